/* Which cores each of a node's ranks gets. */
#pragma once

#include "launcher/node/gpus.h"

/* Local rank i uses gpus->items[i], if there is one. Never fails: with no topology, or a NULL
 * result, ranks stay unbound. `mode` is a --numa-binding value; NULL is our default. */
struct binding *binding_plan(int rank_count, const struct gpu_list *gpus, const char *mode);
void binding_destroy(struct binding *binding);

/* For the rank's process, between fork and exec. */
void binding_apply(const struct binding *binding, int local_rank);
/* The physical cores that the rank has to itself, and at least 1. */
int binding_core_count(const struct binding *binding, int local_rank);
