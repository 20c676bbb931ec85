#include "trainer/data/tokens.h"

#include <stdlib.h>

#include "base/alloc.h"

void tokens_reserve(struct tokens *tokens, size_t extra)
{
    if (tokens->ids && tokens->count + extra <= tokens->capacity)
        return;
    tokens->capacity = 2 * tokens->count + extra;
    tokens->ids = xreallocarray(tokens->ids, tokens->capacity, sizeof *tokens->ids);
    tokens->ends = xreallocarray(tokens->ends, tokens->capacity, sizeof *tokens->ends);
}

void tokens_free(struct tokens *tokens)
{
    free(tokens->ids);
    free(tokens->ends);
    *tokens = (struct tokens){0};
}
