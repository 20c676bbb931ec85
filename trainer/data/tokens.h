/* A growing list of tokens. A zeroed list is empty. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct tokens {
    int32_t *ids;
    uint32_t *ends; /* the byte of its text just after each token */
    size_t count;
    size_t capacity;
};

/* Room for `extra` more. */
void tokens_reserve(struct tokens *tokens, size_t extra);
void tokens_free(struct tokens *tokens);

static inline void tokens_add(struct tokens *tokens, int32_t id, size_t end)
{
    if (tokens->count == tokens->capacity)
        tokens_reserve(tokens, 1);
    tokens->ids[tokens->count] = id;
    tokens->ends[tokens->count++] = (uint32_t)end;
}
