/* The op table's attention. */
#pragma once

#include "trainer/cuda/gpu.h"

struct attender *attender_create(struct gpu *gpu);
void attender_destroy(struct gpu *gpu);

/* The scratch that the ops will cut, and the memory that `reserve` takes for itself. */
size_t gpu_attention_scratch_bytes(struct gpu *gpu, const struct workload *workload);
size_t gpu_attention_own_bytes(const struct workload *workload);
int gpu_attention_reserve(struct gpu *gpu, const struct workload *workload, struct error *error);

void gpu_attention_forward(struct device *device, const struct attention *attention);
void gpu_attention_backward(struct device *device, const struct attention *attention,
                            struct matrix d_out, struct matrix dq, struct matrix dk,
                            struct matrix dv);
