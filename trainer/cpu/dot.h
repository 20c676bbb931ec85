/* Products in AVX-512's bf16 instructions, on one thread, for processors that have them. oneDNN's
 * kernels would need the left operand copied together, the result rounded in a further pass, and
 * code compiled for each shape. */
#pragma once

#include "trainer/cpu/fetch.h"
#include "trainer/cpu/matmul.h"

enum { DOT_ROW_UNIT = 6 };

/* c = factor (earlier + left right), or c += that. */
struct dot {
    /* Pieces that lie end to end along the depth, each padded to even. Rows are contiguous. */
    const struct operand *left;
    int pieces;
    struct operand right;   /* packed */
    struct operand earlier; /* in f32; optional */
    float factor;
    struct operand c;
    enum matmul_mode mode;
    struct fetch *fetch; /* optional: goes on meanwhile */
};

void dot_run(const struct dot *dot);

/* c = left right, or c += that, for operands that are in the cache. */
void dot_plain(struct operand left, struct operand right, struct operand c, enum matmul_mode mode);
