/* The job's ranks together: finding each other through the store, and collectives that work for a
 * single rank too. When a collective fails, the error says "lost a peer", by which ddlaunch knows
 * not to blame this rank, unless its own device has failed. */
#pragma once

#include "trainer/job/place.h"
#include "trainer/ops/comm.h"

struct group {
    const struct place *place;
    const struct comm_ops *ops;
    struct comm *comm;
    char session[17]; /* random, and the same on all ranks of this attempt */
};

/* Waits for all ranks without limit, or until `*stop`. */
int group_join(struct group *group, const struct place *place, struct device *device,
               const volatile int *stop, struct error *error);
/* Waits for nobody. Accepts a zeroed group. */
void group_leave(struct group *group);
/* For all ranks to call before they end together: nobody's exit then breaks a collective that
 * another rank has yet to finish. */
void group_farewell(struct group *group);

int group_sum(struct group *group, float *values, size_t count, struct error *error);
int group_gather(struct group *group, const void *mine, size_t bytes, void *all,
                 struct error *error);
int group_broadcast(struct group *group, void *host, size_t bytes, int root, struct error *error);
int group_barrier(struct group *group, struct error *error);
