/* What `ddtrain bench` knows of a model with random weights and samples. */
#pragma once

#include "trainer/models/family.h"

#define BENCH_NO_SHAPE                                                                             \
    "there is no --shape %s: choose smollm2-135m, llama-3.2-1b, llama-3-8b, wan-1.3b or "          \
    "wan-i2v-14b"

/* The first member of a family's own state. */
struct bench_model {
    struct adapter *adapter;
    int layers;
    int tokens, targets; /* of one sample; its loss is a sum over the targets */
};

struct bench_family {
    const struct family *family;
    size_t size; /* of its state, which starts zeroed and is closed even after a failure */
    int (*open)(struct bench_model *model, const char *shape, const struct model_request *request,
                struct error *error);
    void (*close)(struct bench_model *model);
    size_t (*working_bytes)(const void *model, const struct plan *plan);
    int (*load)(struct bench_model *model, const struct plan *plan, struct error *error);
    /* Adds to `*loss`. Returns when the device has finished. */
    int (*run)(struct bench_model *model, int samples, struct pass pass, double *loss,
               struct error *error);
};

extern const struct bench_family bench_llama, bench_wan;
