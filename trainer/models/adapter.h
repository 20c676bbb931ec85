/* A model's linears and all their LoRA weights, which lie in one f32 vector on the device. A model
 * declares its linears first, so that memory can be planned before any of it is taken. */
#pragma once

#include "base/arena.h"
#include "trainer/ops/backend.h"

struct lora {
    int rank;
    double alpha, dropout;
    const char *targets; /* as for --targets; NULL for none */
};

/* Calls `mark` for each name in the list, and fails on one that it does not know. */
int lora_mark_targets(const char *targets, bool (*mark)(void *context, const char *target),
                      void *context, const char *choices, struct error *error);

/* A is [rank, inputs] and B is [outputs, rank]. */
struct adapter_tensor {
    const char *module; /* the frozen weight's name, without ".weight" */
    bool is_b;
    int rows, columns;
    size_t at; /* in the vector */
};

struct adapter_linear {
    struct linear_spec spec;
    struct linear_needs needs;
    size_t at;
    struct linear *loaded;
    struct adapter_linear *next;
};

/* Set `device` and `lora`, and zero the rest. */
struct adapter {
    struct device *device;
    struct lora lora;
    struct adapter_linear *first, *last;
    struct adapter_tensor *tensors; /* in the vector's order */
    size_t tensor_count, length;
    float *values, *gradients;
    struct arena arena;
};

/* `spec` has its shapes, weights and `adapted` marks; `modules` names its parts. */
struct adapter_linear *adapter_declare(struct adapter *adapter, struct linear_spec spec,
                                       const char *const *modules);
/* Of the vector. */
size_t adapter_bytes(const struct adapter *adapter);
/* All that adapter_load will take. */
size_t adapter_load_bytes(const struct adapter *adapter);
/* Loads every linear, with an adapter of zeros. */
int adapter_load(struct adapter *adapter, const volatile int *stop, struct error *error);
void adapter_free(struct adapter *adapter);

/* A zeroed host vector, for the caller to free. */
float *adapter_host_vector(const struct adapter *adapter, struct error *error);
/* PEFT's start, in a zeroed host vector: A uniform within 1 / sqrt(inputs), and B zero. */
void adapter_initial_values(const struct adapter *adapter, uint64_t key, float *host);
void adapter_upload(struct adapter *adapter, const void *host);
/* After `values` have changed on the device. */
void adapter_refresh(struct adapter *adapter);
