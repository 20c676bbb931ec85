/* The Llama network on a device: llama.c declares it, llama_memory.c lays out and loads it, and
 * llama_pass.c runs it. Where its weights come from is the caller's business. */
#pragma once

#include "trainer/data/packer.h"
#include "trainer/models/family.h"
#include "trainer/models/llama_config.h"
#include "trainer/models/weights.h"

enum { LLAMA_QKV, LLAMA_OUT, LLAMA_GATE_UP, LLAMA_DOWN, LLAMA_LINEARS };

struct llama_norm {
    struct host_array stored;
    float *weight;
};

/* Matrices have room for the plan's rows. The backward pass finds here what it does not remake. */
struct llama_layer {
    struct adapter_linear *linears[LLAMA_LINEARS];
    struct llama_norm attention_norm, mlp_norm;
    struct matrix input, low[LLAMA_LINEARS];
    struct llama_kept {
        struct matrix qkv, attended, middle, gate_up;
        float *statistics;
    } kept;              /* recomputed layers share theirs with the layer after them */
    struct matrix cache; /* when generating: [positions, keys then values] */
};

/* One micro-batch, as uploaded. */
struct llama_inputs {
    int32_t *tokens, *positions, *starts, *key_starts;
    int32_t *picks, *targets; /* the rows that need logits, and what they predict */
    int32_t *places;          /* for each row, its number among those, or -1 */
    uint64_t *row_keys, *picked_keys;
};

struct llama {
    struct llama_config config;
    struct adapter adapter;
    struct device *device;
    const volatile int *stop;
    struct adapter_linear *embedding, *head;
    struct llama_layer *layers;
    struct llama_norm final_norm;
    int cache_positions; /* set before planning to generate, and 0 to train */

    struct plan plan;
    void *memory; /* holds everything below, and the layers' matrices */
    struct matrix normed, branch, activated, last, logits, d_sum, d_attended, d_qkv;
    struct llama_inputs inputs;
    float *rope_table;
    double *loss;
};

/* Set `config`, `device` and `stop` in a zeroed struct first. Free it even after a failure. */
int llama_declare(struct llama *llama, struct lora lora, struct weight_source source,
                  struct error *error);
void llama_free(struct llama *llama);

size_t llama_working_bytes(const struct llama *llama, const struct plan *plan);
/* For generation, in which a prompt comes `rows` at a time. */
int llama_plan(const struct llama *llama, int rows, int threads, struct plan *plan,
               struct error *error);
int llama_load(struct llama *llama, const struct plan *plan, struct error *error);

/* Queues one micro-batch. Its loss is added to a sum on the device. */
int llama_run(struct llama *llama, const struct micro_batch *batch, struct pass pass,
              struct error *error);
/* Waits for the device, adds that sum to `*loss`, and clears it. */
int llama_collect_loss(struct llama *llama, double *loss, struct error *error);
/* Extends a text, of which `past` tokens are in the cache, by at most the plan's rows. Writes the
 * last token's logits, [vocabulary], to the host. */
int llama_extend(struct llama *llama, const int32_t *tokens, int count, int past, float *logits,
                 struct error *error);
