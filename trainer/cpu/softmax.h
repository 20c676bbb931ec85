/* Attention's work between its products, on one tile of scores that lie as [key, query]: maxima and
 * sums then run down the lanes of a vector, and never across them. Logarithms are to base 2. */
#pragma once

#include "trainer/cpu/operand.h"

/* Stands for a score that the mask hides. */
#define HIDDEN_SCORE (-1e30f)

struct tile {
    enum element_type type;
    int keys, queries; /* multiples of 32, and of 64 */
    float factor;      /* from a score to the logarithm of its weight */
    float *scores, *slopes;
    /* In `type`. A right operand is packed if that is bf16. */
    void *left_shares, *left_slopes, *right;
};

static inline struct operand tile_right(const struct tile *tile)
{
    int step = tile->type == ELEMENT_F32;
    return (struct operand){tile->right,   tile->type,           tile->keys,
                            tile->queries, step * tile->queries, step};
}

/* One step of the online softmax. Raises each query's `top`, writes the weights below it to
 * `right`, and adds them to `sum`. `fade` is what earlier weights are to be multiplied by. */
void softmax_forward(const struct tile *tile, float *top, float *sum, float *fade);
/* From the scores and their shares' slopes: the shares, and the scores' slopes in both forms. */
void softmax_backward(const struct tile *tile, const float *log_sums, const float *mean_slopes);
