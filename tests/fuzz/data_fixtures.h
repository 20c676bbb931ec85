/* For the targets of the trainer's data layer. */
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/fuzz/fuzz.h"
#include "trainer/data/tokenizer.h"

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

struct fuzz_model {
    char *folder;
    struct tokenizer *tokenizer;
};

/* A few letters, and the special tokens of every chat format. */
static inline struct fuzz_model fuzz_model(void)
{
    static struct fuzz_model model;
    if (!model.folder) {
        model.folder = fuzz_source_path("model");
        model.tokenizer = tokenizer_open(model.folder, &(struct error){0});
        REQUIRE(model.tokenizer);
    }
    return model;
}
