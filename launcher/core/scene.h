/* An attempt as its agents last reported it, and the means to say what is wrong with it. */
#pragma once

#include "rendezvous/vitals.h"

struct scene_node {
    const char *host;
    int number; /* the coordinator's */
    int first_rank, slots;
    bool is_done; /* its processes are gone */
    int64_t heard_ms;
    struct arena arena;
    struct vitals vitals; /* empty until it has been heard */
};

struct scene_rank {
    const struct scene_node *node;
    struct rank_vitals vitals;
    const char *model; /* of its GPU, or "" */
};

/* `warning` is NULL for a remark that is no fault. */
typedef void scene_say_cb(void *context, const struct warning *warning, const char *text);

/* Whoever makes one fills in the nodes' first four fields, and then calls scene_seat_ranks. */
struct scene {
    struct scene_node *nodes;
    int node_count;
    struct scene_rank *ranks;
    int rank_count;
    scene_say_cb *say;
    void *context;
};

/* Ranks, in rising order. A zeroed set is empty. */
struct rank_set {
    int *items;
    int count;
};

void scene_seat_ranks(struct scene *scene);
void scene_take(struct scene *scene, int64_t now_ms, int place, const struct vitals *vitals);
void scene_free(struct scene *scene);

void rank_set_add(struct rank_set *set, int rank);
bool rank_set_equal(const struct rank_set *a, const struct rank_set *b);
void rank_set_free(struct rank_set *set);

/* Appends "rank 3 on gpu2 (GPU 1)" or "ranks 8-15 on gpu[2-3]". */
void scene_name(const struct scene *scene, const struct rank_set *set, struct buffer *text);
/* Says the text, and empties it. */
void scene_warn(const struct scene *scene, enum warning_kind kind, const struct rank_set *set,
                struct buffer *text);
/* Says the ranks' names and then `how`. */
void scene_all_clear(const struct scene *scene, enum warning_kind kind, const struct rank_set *set,
                     const char *how);
