#include "trainer/check/random_llama.h"

#include <stdlib.h>

#include "base/strv.h"
#include "trainer/ops/host_memory.h"

/* Beyond the pool's limit, far past any cache, weights share memory. */
enum { PATTERN_LENGTH = 1000003, MAX_POOL_LENGTH = 1 << 30 };
enum { KEY_WEIGHTS, KEY_ADAPTER, KEY_B, KEY_TOKENS };

static float signed_unit(uint64_t key, uint64_t counter)
{
    return 2 * random_unit(key, counter) - 1;
}

static int fill_pool(struct random_llama *self, const struct llama_config *config,
                     struct error *error)
{
    size_t heads = (size_t)2 * (config->heads + config->kv_heads) * config->head_size;
    size_t rows = config->layers * (heads + (size_t)3 * config->ffn) +
                  (size_t)(config->tied ? 1 : 2) * config->vocabulary;
    size_t length =
        rows * config->hidden < MAX_POOL_LENGTH ? rows * config->hidden : MAX_POOL_LENGTH;
    if (!(self->pool = host_allocate(NULL, length * sizeof *self->pool, error)))
        return -1;
    self->pool_length = length;
    float bound = 1 / sqrtf((float)config->hidden);
    for (size_t i = 0; i < length; i++)
        self->pool[i] = i < PATTERN_LENGTH ? bf16_from_float(bound * signed_unit(KEY_WEIGHTS, i))
                                           : self->pool[i - PATTERN_LENGTH];
    return 0;
}

static int find(void *context, const char *name, int rows, int columns, struct host_array *weight,
                struct error *error)
{
    (void)error;
    struct random_llama *self = context;
    if (rows == 0) {
        float *vector = arena_array(&self->arena, columns, sizeof *vector);
        float middle = text_ends_with(name, "norm.weight") ? 1 : 0;
        for (int i = 0; i < columns; i++)
            vector[i] = middle + signed_unit(self->taken + strlen(name), i) / 4;
        *weight = (struct host_array){vector, ELEMENT_F32};
        return 0;
    }
    size_t count = (size_t)rows * columns;
    if (self->taken + count > self->pool_length)
        self->taken = 0;
    *weight = (struct host_array){self->pool + self->taken, ELEMENT_BF16};
    self->taken += count;
    return 0;
}

int random_llama_open(struct random_llama *self, struct device *device,
                      const struct llama_config *config, struct lora lora, const volatile int *stop,
                      struct error *error)
{
    *self = (struct random_llama){.llama = {.config = *config, .device = device, .stop = stop}};
    if (fill_pool(self, config, error) < 0)
        return -1;
    return llama_declare(&self->llama, lora, (struct weight_source){find, self}, error);
}

int random_llama_load(struct random_llama *self, const struct plan *plan, struct error *error)
{
    struct adapter *adapter = &self->llama.adapter;
    float *values;
    if (llama_load(&self->llama, plan, error) < 0 ||
        !(values = adapter_host_vector(adapter, error)))
        return -1;
    float bound = 1 / sqrtf((float)self->llama.config.hidden);
    for (size_t i = 0; i < adapter->length; i++)
        values[i] = bound * signed_unit(KEY_B, i);
    adapter_initial_values(adapter, KEY_ADAPTER, values);
    adapter_upload(adapter, values);
    free(values);
    return 0;
}

void random_llama_pack(struct random_llama *self, const int *lengths, int count, int unlabelled)
{
    int32_t *offsets = arena_array(&self->arena, count + 1, sizeof *offsets);
    int64_t *samples = arena_array(&self->arena, count, sizeof *samples);
    for (int i = 0; i < count; i++) {
        offsets[i + 1] = offsets[i] + lengths[i];
        samples[i] = i;
    }
    int rows = offsets[count], labelled = 0;
    int32_t *tokens = arena_array(&self->arena, 3 * (size_t)rows, sizeof *tokens);
    int32_t *positions = tokens + rows, *targets = positions + rows;
    for (int row = 0; row < rows; row++)
        tokens[row] = (int32_t)(random_at(KEY_TOKENS, row) % self->llama.config.vocabulary);
    for (int i = 0; i < count; i++) {
        for (int row = offsets[i]; row < offsets[i + 1]; row++) {
            positions[row] = row - offsets[i];
            bool predicts = positions[row] >= unlabelled && row + 1 < offsets[i + 1];
            targets[row] = predicts ? tokens[row + 1] : NO_TARGET;
            labelled += predicts;
        }
    }
    self->batch =
        (struct micro_batch){rows, labelled, count, tokens, positions, targets, offsets, samples};
}

void random_llama_close(struct random_llama *self)
{
    llama_free(&self->llama);
    host_release(NULL, self->pool);
    arena_free(&self->arena);
}
