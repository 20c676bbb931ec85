/* One row's tokens, and which of them the model learns to predict. A zeroed sample is empty. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "trainer/data/tokens.h"

enum { NO_TARGET = -100 };

struct sample {
    struct tokens tokens;
    struct buffer labels; /* an int32_t for each token: its id, or NO_TARGET */
    bool spells_special;  /* a special token's spelling was kept as text */
    bool empty_response;
};

void sample_clear(struct sample *sample);
void sample_add(struct sample *sample, int32_t id, int32_t label);
/* Labels the tokens that have none yet: to be learned are those that end after byte `learn_from`.
 */
void sample_label(struct sample *sample, size_t learn_from);
const int32_t *sample_labels(const struct sample *sample);
void sample_free(struct sample *sample);
