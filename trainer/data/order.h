/* Which samples make up each optimizer step. Nothing here has state or knows of ranks, so a run
 * resumes from its step number alone. Every epoch visits every sample once, in a new order, and
 * its last batch may be short. */
#pragma once

#include <stdint.h>

struct order {
    uint64_t seed;
    int64_t samples; /* at least 1 */
    int32_t batch;   /* at least 1 */
};

int64_t order_steps_per_epoch(const struct order *order);
/* Writes the samples of a step, counted from 0, and returns how many: at most `batch`. */
int32_t order_batch(const struct order *order, int64_t step, int64_t *samples);
