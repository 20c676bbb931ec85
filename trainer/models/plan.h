/* The memory plan: made before anything is loaded, so that a run that starts also finishes. */
#pragma once

#include "trainer/models/adapter.h"

struct plan {
    int longest, samples; /* the longest sample, and the most in one micro-batch */
    int rows;             /* samples are packed up to this many tokens; at least the longest */
    int logit_rows;
    int recomputed; /* layers that keep only their input, and run again in the backward pass */
    int reattended; /* with `whole_samples`: how many of those run their attention again too */
    size_t bytes;
};

/* A limit on the process's addresses. Zeroed, it is none. */
struct plan_ulimit {
    const char *name;
    size_t bytes;
    int64_t unplanned_bytes; /* what it counts beside a plan's bytes; mapped files make it less */
};

struct plan_request {
    int longest, samples; /* the longest sample, and the most that a rank may get at once */
    int layers;
    /* Samples are never packed or cut, and so long that attention is most of their work: a
     * recomputed layer keeps its attention's output, while there is room. */
    bool whole_samples;
    size_t fixed_bytes; /* weights, adapter and optimizer */
    size_t (*working_bytes)(const void *model, const struct plan *plan);
    const void *model;
    struct plan_ulimit ulimit;
};

/* The limit on a CPU, for a model that is open and not yet loaded, and that will be given about so
 * many micro-batches of different shapes. */
struct plan_ulimit plan_find_ulimit(const struct adapter *adapter, int threads, double shapes);
/* The fastest plan that fits the device, or an error with the numbers. */
int plan_make(const struct device *device, const struct plan_request *request, struct plan *plan,
              struct error *error);
