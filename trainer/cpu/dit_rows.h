/* The row ops of diffusion transformers. trainer/ops/backend.h says what they do. */
#pragma once

#include "trainer/cpu/cpu.h"

void cpu_layer_norm_forward(struct device *device, struct matrix x, struct matrix branch,
                            const float *gate, struct layer_norm norm, struct matrix sum,
                            struct matrix y);
void cpu_layer_norm_backward(struct device *device, struct matrix sum, const float *gate,
                             struct layer_norm norm, struct matrix dy, struct matrix d_sum,
                             struct matrix d_branch);
void cpu_qk_norm_forward(struct device *device, struct matrix x, struct qk_norm norm,
                         struct matrix y);
void cpu_qk_norm_backward(struct device *device, struct matrix x, struct qk_norm norm,
                          struct matrix dy);
void cpu_activate(struct device *device, enum activation kind, struct matrix x, struct matrix y);
void cpu_gelu_backward(struct device *device, struct matrix x, struct matrix dy);
void cpu_add(struct device *device, struct matrix a, struct matrix b, struct matrix sum);
void cpu_squared_error(struct device *device, struct matrix y, const float *targets, bool backward,
                       double *loss);
