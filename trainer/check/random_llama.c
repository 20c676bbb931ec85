#include "trainer/check/random_llama.h"

enum { KEY_TOKENS = 3 };

int random_llama_open(struct random_llama *self, struct device *device,
                      const struct llama_config *config, struct lora lora, const volatile int *stop,
                      struct error *error)
{
    *self = (struct random_llama){.llama = {.config = *config, .device = device, .stop = stop}};
    size_t heads = (size_t)2 * (config->heads + config->kv_heads) * config->head_size;
    size_t rows = config->layers * (heads + (size_t)3 * config->ffn) +
                  (size_t)(config->tied ? 1 : 2) * config->vocabulary;
    if (random_weights_open(&self->weights, rows, config->hidden, error) < 0)
        return -1;
    return llama_declare(&self->llama, lora, random_weights_source(&self->weights), error);
}

int random_llama_load(struct random_llama *self, const struct plan *plan, struct error *error)
{
    if (llama_load(&self->llama, plan, error) < 0)
        return -1;
    return random_weights_fill_adapter(&self->weights, &self->llama.adapter, error);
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
    self->batch = (struct micro_batch){rows,    labelled, count,   tokens, positions,
                                       targets, offsets,  samples, 0};
}

void random_llama_close(struct random_llama *self)
{
    llama_free(&self->llama);
    random_weights_close(&self->weights);
    arena_free(&self->arena);
}
