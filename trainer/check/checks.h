/* The checks that `ddtrain selfcheck` runs on each rig. */
#pragma once

#include "trainer/check/rig.h"

/* How far a result may be from the reference's. */
enum exactness {
    EXACT_AS_F32,         /* whatever the precision */
    EXACT_AS_ACTIVATIONS, /* bf16 under FP8 */
    EXACT_AS_PRODUCTS,
    EXACT_AS_MODEL, /* rounding errors of many ops on top of each other */
};

struct check {
    const char *name;
    void (*run)(struct rig *rig, const void *shape);
    const void *shape;
    enum exactness exactness;
    bool brief; /* part of the short form that starts every GPU run */
};

/* Each list ends with a zeroed check. */
extern const struct check linear_checks[], op_checks[], model_checks[];

/* False for the check of an optional op that the device lacks. */
bool check_applies(const struct check *check, const struct device *device);

/* Compares the reference's gradient of a tiny model with finite differences. */
int check_gradient(struct device *reference, double *worst, struct error *error);
