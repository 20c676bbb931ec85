/* The kernels around cuDNN's attention, and plain attention for what cuDNN is not asked to do. */
#pragma once

#include "trainer/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { STAGE_MAX_MATRICES = 5, MAX_HEAD_SIZE = 128 };

/* Copies between a model's rows and the rows that cuDNN is given, the stage. */
struct stage_copy {
    bool inward;
    int rows;
    const int32_t *picks; /* [rows]: the model's row, or -1 for padding, which goes in as zeros */
    int count;
    struct matrix of_model[STAGE_MAX_MATRICES], staged[STAGE_MAX_MATRICES];
    /* Optional. [model's rows, heads], and staged [rows / run, heads, run]. */
    float *statistics, *staged_statistics;
    int heads, run;
};

void gpu_stage_copy(struct gpu *gpu, struct stage_copy copy);

/* Without tensor cores: for f32, and for generation's few queries. */
void gpu_plain_attention_forward(struct gpu *gpu, const struct attention *attention);
/* f32 only. */
void gpu_plain_attention_backward(struct gpu *gpu, const struct attention *attention,
                                  struct matrix d_out, struct matrix dq, struct matrix dk,
                                  struct matrix dv);

#ifdef __cplusplus
}
#endif
