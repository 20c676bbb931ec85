/* Packs a rank's share of a step into micro-batches: whole samples end to end, with no padding. */
#pragma once

#include "trainer/data/dataset.h"

/* The arrays are the packer's, and last until its next call. */
struct micro_batch {
    int32_t token_count;
    int32_t target_count;
    int32_t sample_count;
    const int32_t *tokens;    /* [token_count] */
    const int32_t *positions; /* [token_count], counted within each sample */
    const int32_t *targets;   /* [token_count], the token to predict there, or NO_TARGET */
    const int32_t *offsets;   /* [sample_count + 1], where each sample starts */
    const int64_t *samples;   /* [sample_count], their numbers in the data set */
    int32_t shared; /* so many of the first sample's tokens start all the others, and are left out
                       there */
};

struct batch_size {
    int64_t tokens;
    int64_t targets;
};

struct packer;

/* A micro-batch holds at most `max_tokens`, or else one longer sample alone. With `share_starts`,
 * an unlabelled start that all its samples have, such as a system prompt, is in it once. */
struct packer *packer_create(struct dataset *dataset, int32_t max_tokens, bool share_starts);
void packer_destroy(struct packer *packer);

/* The share may be empty. */
struct batch_size packer_start(struct packer *packer, const int64_t *samples, int32_t count);
/* 1 with the next micro-batch, 0 when the share is used up, or -1. */
int packer_next(struct packer *packer, struct micro_batch *batch, struct error *error);
