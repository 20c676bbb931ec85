/* A Llama of random weights, and random samples for it: for checks and benchmarks. */
#pragma once

#include "trainer/check/random_weights.h"
#include "trainer/models/llama.h"

/* The same for the same arguments, on any device. */
struct random_llama {
    struct llama llama;
    struct random_weights weights;
    struct micro_batch batch;
    struct arena arena;
};

/* Declares the model. Close it even after a failure. */
int random_llama_open(struct random_llama *self, struct device *device,
                      const struct llama_config *config, struct lora lora, const volatile int *stop,
                      struct error *error);
/* Loads it, with a random adapter. */
int random_llama_load(struct random_llama *self, const struct plan *plan, struct error *error);
/* Fills `batch`. The first `unlabelled` tokens of each sample, and its last, predict nothing. */
void random_llama_pack(struct random_llama *self, const int *lengths, int count, int unlabelled);
void random_llama_close(struct random_llama *self);
