/* Products of row-major matrices, on cuBLASLt. */
#pragma once

#include <library_types.h>

#include "trainer/cuda/gpu.h"

/* The matrix counts its stride in elements of this type. */
struct operand {
    struct matrix matrix;
    cudaDataType type;
    bool transposed;
    const float *scale; /* of an FP8 operand: what each element stands for a multiple of */
};

/* out = a b + bias, or out += a b. In FP8, `b` is transposed and `a` is not. */
struct product {
    struct operand a, b, out;
    const void *bias; /* optional, [out's columns], of out's type */
    bool adds;
    bool fast_sums; /* FP8 only: partial sums are kept in less than f32 */
};

struct products *products_create(struct gpu *gpu);
void products_destroy(struct gpu *gpu);

void product_run(struct gpu *gpu, struct product product);
