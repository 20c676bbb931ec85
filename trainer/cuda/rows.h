/* The op table's ops that are one kernel each. */
#pragma once

#include "trainer/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* elementwise.cu */
void gpu_gather(struct device *device, struct matrix from, const int32_t *picks, struct matrix to);
void gpu_rope(struct device *device, struct matrix heads, int head_size, const int32_t *positions,
              const float *table, bool inverse);
void gpu_swiglu_forward(struct device *device, struct matrix gate_up, struct matrix y);
void gpu_swiglu_backward(struct device *device, struct matrix gate_up, struct matrix dy);
void gpu_activate(struct device *device, enum activation kind, struct matrix x, struct matrix y);
void gpu_gelu_backward(struct device *device, struct matrix x, struct matrix dy);
void gpu_add(struct device *device, struct matrix a, struct matrix b, struct matrix sum);

/* norms.cu */
void gpu_norm_forward(struct device *device, struct matrix x, struct matrix branch,
                      const float *weight, float epsilon, struct matrix sum, struct matrix y);
void gpu_norm_backward(struct device *device, struct matrix sum, const float *weight, float epsilon,
                       struct matrix dy, struct matrix d_sum);
void gpu_layer_norm_forward(struct device *device, struct matrix x, struct matrix branch,
                            const float *gate, struct layer_norm norm, struct matrix sum,
                            struct matrix y);
void gpu_layer_norm_backward(struct device *device, struct matrix sum, const float *gate,
                             struct layer_norm norm, struct matrix dy, struct matrix d_sum,
                             struct matrix d_branch);
void gpu_qk_norm_forward(struct device *device, struct matrix x, struct qk_norm norm,
                         struct matrix y);
void gpu_qk_norm_backward(struct device *device, struct matrix x, struct qk_norm norm,
                          struct matrix dy);

/* learning.cu */
void gpu_cross_entropy(struct device *device, struct matrix logits, const int32_t *targets,
                       bool backward, double *loss);
void gpu_squared_error(struct device *device, struct matrix y, const float *targets, bool backward,
                       double *loss);
void gpu_sum_squares(struct device *device, const float *values, size_t count, double *sum);
void gpu_adamw(struct device *device, struct adamw_step step, size_t count, const float *gradients,
               float *values, float *means, float *squares);

#ifdef __cplusplus
}
#endif
