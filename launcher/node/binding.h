/* Which cores each of a node's ranks gets. */
#pragma once

#include "launcher/node/gpus.h"

/* node, socket, exclusive and core-complex, as in torchrun, and none. */
bool binding_mode_is_known(const char *mode);

/* Local rank i uses gpus->items[i], if there is one. Never fails: with no topology, or a NULL
 * result, ranks stay unbound. `mode` is a --numa-binding value; NULL is our default. The other
 * calls accept a NULL binding. */
struct binding *binding_plan(int rank_count, const struct gpu_list *gpus, const char *mode);
void binding_destroy(struct binding *binding);

/* For the rank's process, between fork and exec. */
void binding_apply(const struct binding *binding, int local_rank);
/* The physical cores that the rank has to itself, or its part of shared ones, and at least 1. For a
 * lone rank with no GPU, only this call loads the topology. */
int binding_core_count(const struct binding *binding, int local_rank);
