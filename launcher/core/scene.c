#include "launcher/core/scene.h"

#include <stdlib.h>
#include <string.h>

#include "hostfiles/hostlist.h"

enum { RANGES_SHOWN = 8 };

void scene_seat_ranks(struct scene *scene)
{
    const struct scene_node *last = &scene->nodes[scene->node_count - 1];
    scene->rank_count = last->first_rank + last->slots;
    scene->ranks = xcalloc((size_t)scene->rank_count, sizeof *scene->ranks);
    for (const struct scene_node *node = scene->nodes; node <= last; node++)
        for (int i = 0; i < node->slots; i++)
            scene->ranks[node->first_rank + i] =
                (struct scene_rank){node, {.gpu = VITALS_UNKNOWN, .place = "", .process = ""}, ""};
}

void scene_take(struct scene *scene, int64_t now_ms, int place, const struct vitals *vitals)
{
    struct scene_node *node = &scene->nodes[place];
    if (vitals->rank_count != node->slots)
        return;
    arena_free(&node->arena);
    node->vitals = vitals_copy(vitals, &node->arena);
    node->heard_ms = now_ms;
    for (int i = 0; i < node->slots; i++) {
        const struct gpu_vitals *gpu = vitals_gpu_of(&node->vitals, i);
        scene->ranks[node->first_rank + i] =
            (struct scene_rank){node, node->vitals.ranks[i], gpu ? gpu->model : ""};
    }
}

void scene_free(struct scene *scene)
{
    for (int i = 0; i < scene->node_count; i++)
        arena_free(&scene->nodes[i].arena);
    free(scene->nodes);
    free(scene->ranks);
    *scene = (struct scene){0};
}

void rank_set_add(struct rank_set *set, int rank)
{
    if (!(set->count & (set->count - 1)))
        set->items = xreallocarray(set->items, 2 * (size_t)set->count + 1, sizeof *set->items);
    set->items[set->count++] = rank;
}

bool rank_set_equal(const struct rank_set *a, const struct rank_set *b)
{
    return a->count == b->count &&
           (!a->count || memcmp(a->items, b->items, (size_t)a->count * sizeof *a->items) == 0);
}

void rank_set_free(struct rank_set *set)
{
    free(set->items);
    *set = (struct rank_set){0};
}

static void add_ranges(const struct rank_set *set, struct buffer *text)
{
    int first = 0;
    for (int shown = 0, last; first < set->count && shown < RANGES_SHOWN; shown++) {
        for (last = first; last + 1 < set->count && set->items[last + 1] == set->items[last] + 1;)
            last++;
        buffer_printf(text, "%s%d", first ? "," : "", set->items[first]);
        if (last > first)
            buffer_printf(text, "-%d", set->items[last]);
        first = last + 1;
    }
    if (first < set->count)
        buffer_printf(text, " and %d more", set->count - first);
}

void scene_name(const struct scene *scene, const struct rank_set *set, struct buffer *text)
{
    struct strv hosts = {0};
    const struct scene_node *node = NULL;
    for (int i = 0; i < set->count; i++)
        if (scene->ranks[set->items[i]].node != node) {
            node = scene->ranks[set->items[i]].node;
            strv_add(&hosts, node->host);
        }
    char *folded = hostlist_fold(&hosts);
    buffer_add_text(text, set->count == 1 ? "rank " : "ranks ");
    add_ranges(set, text);
    buffer_printf(text, " on %s", folded);
    const struct gpu_vitals *gpu =
        set->count == 1 && node ? vitals_gpu_of(&node->vitals, set->items[0] - node->first_rank)
                                : NULL;
    if (gpu && gpu->index >= 0)
        buffer_printf(text, " (GPU %d)", gpu->index);
    free(folded);
    strv_free(&hosts);
}

void scene_warn(const struct scene *scene, enum warning_kind kind, const struct rank_set *set,
                struct buffer *text)
{
    scene->say(scene->context, &(struct warning){kind, false, set->items, set->count},
               buffer_text(text));
    buffer_free(text);
}

void scene_all_clear(const struct scene *scene, enum warning_kind kind, const struct rank_set *set,
                     const char *how)
{
    struct buffer text = {0};
    scene_name(scene, set, &text);
    buffer_printf(&text, ": %s", how);
    scene->say(scene->context, &(struct warning){kind, true, set->items, set->count}, text.data);
    buffer_free(&text);
}
