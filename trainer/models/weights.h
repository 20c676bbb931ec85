/* Taking weights of known shapes out of a safetensors file, and noticing those nobody took: a
 * tensor that we would leave out means a model that we would compute wrongly. */
#pragma once

#include "trainer/data/safetensors.h"
#include "trainer/ops/backend.h"

struct weight_source {
    /* A vector has 0 rows. The weight outlives the network. */
    int (*find)(void *context, const char *name, int rows, int columns, struct host_array *weight,
                struct error *error);
    void *context;
};

struct weights {
    struct safetensors *file;
    bool *taken;
};

/* Takes over the file, and fails if it is NULL. */
int weights_adopt(struct weights *weights, struct safetensors *file);
/* Accepts a zeroed struct. */
void weights_close(struct weights *weights);
/* A weight_source's `find`, over a struct weights. A vector has 0 rows, and a single number 0
 * columns too. A matrix may have its columns in several dimensions. */
int weights_take(void *context, const char *name, int rows, int columns, struct host_array *weight,
                 struct error *error);
/* Fails on the first tensor left, but for those whose names end in `harmless`, which may be NULL.
 */
int weights_check_all_taken(const struct weights *weights, const char *harmless,
                            struct error *error);

void weights_widen(struct host_array stored, size_t count, float *values);
/* As f32. */
void weights_upload(struct device *device, float *to, struct host_array stored, size_t count);
