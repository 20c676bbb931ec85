/* The CUDA backend's device: one GPU, with one stream that all work goes through. */
#pragma once

#include <cuda_runtime_api.h>

#include "trainer/ops/block.h"

#ifdef __cplusplus
extern "C" {
#endif

struct gpu {
    struct device device;
    int index;
    int capability; /* 90 for Hopper */
    int multiprocessors;
    bool fp8;
    cudaStream_t stream;
    struct products *products;
    struct loader *loader;
    struct attender *attender;
    double *partial_sums; /* [GPU_PARTIAL_SUMS] */
    /* Holds nothing from one op to the next. */
    void *scratch;
    size_t scratch_bytes;
    /* The first failure sticks, and no work is started after it. */
    bool failed;
    struct error error;
};

enum { GPU_PARTIAL_SUMS = 1024 };

static inline struct gpu *gpu_of(struct device *device)
{
    return (struct gpu *)device;
}

void gpu_fail(struct gpu *gpu, const char *format, ...) PRINTF_LIKE(2, 3);
/* Notes a failure of what it was `doing`. Returns whether all is still well. */
bool gpu_ok(struct gpu *gpu, cudaError_t status, const char *doing);
/* Returns the failure that stuck, if any. */
int gpu_result(const struct gpu *gpu, struct error *error);

/* Cut buffers from the block, and use them if they fit: if not, the device has failed. */
struct block gpu_scratch(struct gpu *gpu);
bool gpu_scratch_fits(struct gpu *gpu, const struct block *block);

void *gpu_allocate(struct device *device, size_t bytes, struct error *error);
void gpu_release(struct device *device, void *memory);
void gpu_zero(struct device *device, void *memory, size_t bytes);
void gpu_upload(struct device *device, void *memory, const void *host, size_t bytes);
int gpu_download(struct device *device, void *host, const void *memory, size_t bytes,
                 struct error *error);
void gpu_copy(struct gpu *gpu, void *to, const void *from, size_t bytes);

#ifdef __cplusplus
}
#endif
