/* What every fuzz target defines, and may use. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/file.h"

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

/* The path of a file in memory that holds these bytes until the next call. */
static inline const char *fuzz_file(const void *data, size_t size)
{
    static int fd = -1;
    static char path[32];
    file_close(&fd);
    fd = memfd_create("input", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && file_write_all(fd, data, size) == 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}
