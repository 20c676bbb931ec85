/* Reads the GPUs' health and their processes from nvidia-smi, one child at a time. Whatever goes
 * wrong with it only makes the readings unknown. */
#pragma once

#include "launcher/node/gpus.h"
#include "rendezvous/vitals.h"

struct gpu_context {
    int gpu; /* its place in the list */
    pid_t pid;
    int used_mib;
};

struct gpu_health {
    const struct gpu_list *list;
    struct gpu_vitals *gpus; /* one for each in the list */
    struct gpu_context *contexts;
    int context_count;
    int64_t readings;
    bool is_hung; /* at the last reading */

    struct children *children;
    const struct strv *env;
    struct capture *capture; /* NULL unless a reading is under way */
};

void gpu_health_init(struct gpu_health *health, const struct gpu_list *list,
                     struct children *children, const struct strv *env);
void gpu_health_free(struct gpu_health *health);
/* Starts a reading, unless one is under way. */
void gpu_health_read(struct gpu_health *health);

/* What a finished nvidia-smi said, in answer to each of the two queries. */
void gpu_health_parse(struct gpu_health *health, const struct capture_result *result);
void gpu_health_parse_contexts(struct gpu_health *health, const struct capture_result *result);
