/* A Llama from a Hugging Face folder, with its tokenizer and text data, as a model family. */
#pragma once

#include "trainer/models/llama.h"
#include "trainer/models/weights.h"

struct llama_model {
    struct model model;
    const struct options *options;
    int threads;
    struct llama llama;
    struct weights weights;
    struct tokenizer *tokenizer;
    struct chat *chat;
    struct llama_samples *samples; /* a list */
};

/* Its models are struct llama_model. */
extern const struct family llama_family;
