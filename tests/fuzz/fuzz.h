/* What every fuzz target defines, and may use. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"

/* Returns 0. A finding is a crash, a sanitizer's report or a failed REQUIRE. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A path under tests/fuzz, for the caller to free. `make check` sets srcdir. */
static inline char *fuzz_source_path(const char *name)
{
    const char *top = getenv("srcdir");
    return xasprintf("%s/tests/fuzz/%s", top ? top : ".", name);
}
