/* The kernels around a linear's products. */
#pragma once

#include "trainer/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `from` is pinned and aligned, and has the rows and columns of `to`, without gaps. */
void gpu_convert(struct gpu *gpu, struct host_array from, struct matrix to);

/* A tensor of the f32 adapter, and a matrix of the same shape. */
struct adapter_piece {
    size_t at;
    struct matrix matrix;
    float scale;
};

struct adapter_pieces {
    int count;
    struct adapter_piece of[1 + LINEAR_MAX_PARTS];
};

/* matrix = scale * values */
void gpu_pieces_set(struct gpu *gpu, struct adapter_pieces pieces, const float *values);
/* gradients += scale * matrix, which is f32 */
void gpu_pieces_add(struct gpu *gpu, struct adapter_pieces pieces, float *gradients);

struct dropout {
    const uint64_t *row_keys;
    uint32_t adapter_id;
    float rate;
};

/* to = dropout(from), or to += dropout(from) */
void gpu_drop(struct gpu *gpu, struct matrix from, struct dropout dropout, bool adds,
              struct matrix to);

/* How a bf16 matrix becomes FP8: each element is divided by `*scale`. */
struct fp8_form {
    float *scale;
    bool wide_range; /* E5M2, not E4M3 */
    /* Optional. The columns from `tail` on are first multiplied by *tail_scale / *head_scale: the
     * scales of the two parts of the matrix that this one will be multiplied by. */
    int tail;
    const float *head_scale, *tail_scale;
};

/* Sets the scale so that the largest element just fits. A NaN makes it NaN. */
void gpu_fp8_measure(struct gpu *gpu, struct matrix from, struct fp8_form form);
/* The elements of `to` are bytes. */
void gpu_fp8_round(struct gpu *gpu, struct matrix from, struct fp8_form form, struct matrix to);
/* To E4M3. */
void gpu_fp8_transpose(struct gpu *gpu, struct matrix from, const float *scale, struct matrix to);

#ifdef __cplusplus
}
#endif
