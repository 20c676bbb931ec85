/* Rounding bf16 matrices to FP8. The elements of an FP8 matrix are bytes. */
#pragma once

#include "trainer/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The scale of a matrix that is rounded again and again, with other values each time. */
struct fp8_scale {
    /* [FP8_SCALE_CELLS], zeroed at first. The first is the power of two that each element was
     * last divided by, or not finite if an element was not. */
    float *cells;
    int turn;
};

enum { FP8_SCALE_CELLS = 4 };

struct fp8_form {
    bool wide_range; /* E5M2, not E4M3 */
    /* Optional. The columns from `tail` on are first multiplied by *tail_scale / *head_scale: the
     * scales of the two parts of the matrix that this one will be multiplied by. */
    int tail;
    const float *head_scale, *tail_scale;
};

/* Sets the scale so that the largest element fits. */
void gpu_fp8_round(struct gpu *gpu, struct matrix from, struct fp8_form form,
                   struct fp8_scale *scale, struct matrix to);
/* Of an FP8 matrix. */
void gpu_fp8_transpose(struct gpu *gpu, struct matrix from, struct matrix to);

#ifdef __cplusplus
}
#endif
