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
