/* For the targets of the trainer's data layer. */
#pragma once

#include <unistd.h>

#include "base/file.h"
#include "tests/fuzz/fuzz.h"
#include "trainer/data/tokenizer.h"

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

static inline size_t fuzz_line_length(const uint8_t *data, size_t size)
{
    const uint8_t *newline = size ? memchr(data, '\n', size) : NULL;
    return newline ? (size_t)(newline + 1 - data) : size;
}

/* A safetensors file, from a header line and the data. */
static inline void fuzz_put_tensors(const char *folder, const char *name, const uint8_t *data,
                                    size_t size)
{
    struct buffer file = {0};
    buffer_add_u64(&file, fuzz_line_length(data, size));
    buffer_add(&file, data, size);
    fuzz_folder_put(folder, name, file.data, file.length);
    buffer_free(&file);
}
