/* Compares each GPU with the others of its model, and names those that are sick. */
#pragma once

#include "launcher/core/scene.h"

enum gpu_fault {
    GPU_HEALTHY,
    GPU_SLOW_CLOCK,
    GPU_THROTTLED,
    GPU_HOT,
    GPU_ECC_ERRORS,
    GPU_NEEDS_RESET,
    GPU_LOST,
};

struct gpu_finding {
    const struct scene_node *node;
    int place; /* among the node's GPUs */
    enum gpu_fault fault;
    int usual_celsius, usual_mhz; /* of the others; VITALS_UNKNOWN if there are none */
};

/* One for each GPU of these nodes, in their order, from the newest readings. The caller frees it.
 */
struct gpu_finding *gpu_faults_find(const struct scene_node *nodes, int node_count, int *count);
/* Appends what is wrong, and the flag or variable that leaves the GPU out. */
void gpu_faults_describe(const struct gpu_finding *finding, bool has_host_list,
                         struct buffer *text);

/* For a running attempt: says each fault of a GPU in use once, and stray contexts. */
struct gpu_faults *gpu_faults_create(const struct scene *scene, bool has_host_list);
/* Accepts NULL. */
void gpu_faults_destroy(struct gpu_faults *faults);
void gpu_faults_judge(struct gpu_faults *faults);
