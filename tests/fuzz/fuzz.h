/* What every fuzz target defines, and may use. */
#pragma once

#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

/* An empty folder in memory. */
static inline char *fuzz_folder_make(void)
{
    char *folder = xstrdup("/dev/shm/fuzz-XXXXXX");
    REQUIRE(mkdtemp(folder));
    return folder;
}

/* Makes the folders in `name` too. */
static inline void fuzz_folder_put(const char *folder, const char *name, const void *data,
                                   size_t size)
{
    char *path = xasprintf("%s/%s", folder, name);
    char *parent = xstrndup(path, (size_t)(strrchr(path, '/') - path));
    REQUIRE(!strchr(name, '/') || file_make_directories(parent, 0700, &(struct error){0}) == 0);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && file_write_all(fd, data, size) == 0);
    file_close(&fd);
    free(parent);
    free(path);
}

static inline void fuzz_folder_remove(char *folder)
{
    REQUIRE(file_remove_tree(folder, &(struct error){0}) == 0);
    free(folder);
}
