/* Random weights for a model of any family: for checks and benchmarks. */
#pragma once

#include "trainer/models/adapter.h"
#include "trainer/models/weights.h"

struct random_weights {
    uint16_t *pool; /* bf16 weights are slices of this */
    size_t pool_length, taken;
    float bound;
    struct arena vectors;
};

/* For a model whose matrices together fill about `rows` rows of its usual width. */
int random_weights_open(struct random_weights *self, size_t rows, int width, struct error *error);
struct weight_source random_weights_source(struct random_weights *self);
/* B is random too, since A has no gradient while B is zero. */
int random_weights_fill_adapter(const struct random_weights *self, struct adapter *adapter,
                                struct error *error);
/* Accepts a zeroed struct. */
void random_weights_close(struct random_weights *self);
