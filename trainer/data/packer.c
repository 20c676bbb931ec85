#include "trainer/data/packer.h"

#include <stdlib.h>

struct entry {
    int64_t sample;
    struct sample_size size;
};

struct packer {
    struct dataset *dataset;
    int32_t max_tokens;
    struct entry *waiting; /* longest first */
    int32_t waiting_count;
    int32_t *tokens, *positions, *targets, *offsets;
    int64_t *samples;
};

struct packer *packer_create(struct dataset *dataset, int32_t max_tokens)
{
    struct packer *packer = xcalloc(1, sizeof *packer);
    int32_t longest = dataset_summary(dataset)->longest;
    size_t capacity = (size_t)(max_tokens > longest ? max_tokens : longest);
    *packer = (struct packer){
        .dataset = dataset,
        .max_tokens = max_tokens,
        .tokens = xcalloc(capacity, sizeof *packer->tokens),
        .positions = xcalloc(capacity, sizeof *packer->positions),
        .targets = xcalloc(capacity, sizeof *packer->targets),
        .offsets = xcalloc(capacity + 1, sizeof *packer->offsets),
        .samples = xcalloc(capacity, sizeof *packer->samples),
    };
    return packer;
}

void packer_destroy(struct packer *packer)
{
    if (!packer)
        return;
    free(packer->waiting);
    free(packer->tokens);
    free(packer->positions);
    free(packer->targets);
    free(packer->offsets);
    free(packer->samples);
    free(packer);
}

/* A total order, so that a run repeats exactly whatever qsort does with ties. */
static int longest_first(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    if (a->size.tokens != b->size.tokens)
        return b->size.tokens - a->size.tokens;
    return (a->sample > b->sample) - (a->sample < b->sample);
}

struct batch_size packer_start(struct packer *packer, const int64_t *samples, int32_t count)
{
    struct batch_size total = {0};
    packer->waiting = xreallocarray(packer->waiting, (size_t)count, sizeof *packer->waiting);
    for (int32_t i = 0; i < count; i++) {
        struct sample_size size = dataset_sample_size(packer->dataset, samples[i]);
        packer->waiting[i] = (struct entry){samples[i], size};
        total.tokens += size.tokens;
        total.targets += size.targets;
    }
    qsort(packer->waiting, (size_t)count, sizeof *packer->waiting, longest_first);
    packer->waiting_count = count;
    return total;
}

static int append(struct packer *packer, struct entry entry, struct micro_batch *batch,
                  struct error *error)
{
    int32_t start = batch->token_count;
    if (dataset_read(packer->dataset, entry.sample, packer->tokens + start, packer->targets + start,
                     error) < 0)
        return -1;
    for (int32_t i = 0; i < entry.size.tokens; i++)
        packer->positions[start + i] = i;
    batch->token_count += entry.size.tokens;
    batch->target_count += entry.size.targets;
    packer->samples[batch->sample_count++] = entry.sample;
    packer->offsets[batch->sample_count] = batch->token_count;
    return 0;
}

int packer_next(struct packer *packer, struct micro_batch *batch, struct error *error)
{
    *batch = (struct micro_batch){
        .tokens = packer->tokens,
        .positions = packer->positions,
        .targets = packer->targets,
        .offsets = packer->offsets,
        .samples = packer->samples,
    };
    int32_t left = 0;
    for (int32_t i = 0; i < packer->waiting_count; i++) {
        struct entry entry = packer->waiting[i];
        if (i > 0 && entry.size.tokens > packer->max_tokens - batch->token_count)
            packer->waiting[left++] = entry;
        else if (append(packer, entry, batch, error) < 0)
            return -1;
    }
    packer->waiting_count = left;
    return batch->sample_count > 0;
}
