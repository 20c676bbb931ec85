/* Many small objects with one lifetime. A zeroed arena is empty. */
#pragma once

#include "base/alloc.h"

struct arena {
    struct arena_block *blocks;
};

/* Zeroed, and aligned for any type. */
NEVER_NULL void *arena_array(struct arena *arena, size_t count, size_t size);
/* A copy with a NUL after it. */
NEVER_NULL char *arena_copy(struct arena *arena, const void *bytes, size_t length);
/* NULL stays NULL. */
char *arena_strdup(struct arena *arena, const char *text);
NEVER_NULL char *arena_printf(struct arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);
void arena_free(struct arena *arena);
