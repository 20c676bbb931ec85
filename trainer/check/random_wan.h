/* A Wan of random weights, and a random clip for it: for checks and benchmarks. */
#pragma once

#include "trainer/check/random_weights.h"
#include "trainer/models/wan.h"

/* The same for the same arguments, on any device. */
struct random_wan {
    struct wan wan;
    struct random_weights weights;
    struct clip clip;
    float *values; /* all the clip's tensors start here */
};

/* Declares the model. Close it even after a failure. */
int random_wan_open(struct random_wan *self, struct device *device, const struct wan_config *config,
                    struct lora lora, struct clip_size size, const volatile int *stop,
                    struct error *error);
/* Loads it, with a random adapter. */
int random_wan_load(struct random_wan *self, const struct plan *plan, struct error *error);
/* Runs the clip `count` times, with new noise each time, and adds the losses to `*loss`. */
int random_wan_run(struct random_wan *self, int count, struct pass pass, double *loss,
                   struct error *error);
void random_wan_close(struct random_wan *self);
