#include "trainer/data/sample.h"

void sample_clear(struct sample *sample)
{
    sample->tokens.count = 0;
    buffer_truncate(&sample->labels, 0);
    sample->spells_special = sample->empty_response = false;
}

void sample_add(struct sample *sample, int32_t id, int32_t label)
{
    tokens_add(&sample->tokens, id, 0);
    buffer_add(&sample->labels, &label, sizeof label);
}

void sample_label(struct sample *sample, size_t learn_from)
{
    const struct tokens *tokens = &sample->tokens;
    size_t first = sample->labels.length / sizeof(int32_t), count = tokens->count - first;
    int32_t *labels = (int32_t *)buffer_reserve(&sample->labels, count * sizeof *labels);
    for (size_t i = 0; i < count; i++)
        labels[i] = tokens->ends[first + i] > learn_from ? tokens->ids[first + i] : NO_TARGET;
    buffer_grew(&sample->labels, count * sizeof *labels);
}

const int32_t *sample_labels(const struct sample *sample)
{
    return (const int32_t *)sample->labels.data;
}

void sample_free(struct sample *sample)
{
    tokens_free(&sample->tokens);
    buffer_free(&sample->labels);
}
