#include "trainer/cuda/gpu.h"

#include <stdarg.h>
#include <stdio.h>

void gpu_fail(struct gpu *gpu, const char *format, ...)
{
    if (gpu->failed)
        return;
    gpu->failed = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(gpu->error.text, sizeof gpu->error.text, format, arguments);
    va_end(arguments);
    error_write_prefix(&gpu->error, "GPU %d", gpu->index);
}

bool gpu_ok(struct gpu *gpu, cudaError_t status, const char *doing)
{
    if (status != cudaSuccess)
        gpu_fail(gpu, "%s (noticed while %s)", cudaGetErrorString(status), doing);
    return !gpu->failed;
}

int gpu_result(const struct gpu *gpu, struct error *error)
{
    return gpu->failed ? error_set(error, "%s", gpu->error.text) : 0;
}

struct block gpu_scratch(struct gpu *gpu)
{
    return (struct block){&gpu->device, (uintptr_t)gpu->scratch};
}

bool gpu_scratch_fits(struct gpu *gpu, const struct block *block)
{
    size_t bytes = block->next - (uintptr_t)gpu->scratch;
    if (bytes > gpu->scratch_bytes)
        gpu_fail(gpu, "an op needs %zu bytes of scratch, and %zu were planned", bytes,
                 gpu->scratch_bytes);
    return !gpu->failed;
}

void *gpu_allocate(struct device *device, size_t bytes, struct error *error)
{
    struct gpu *gpu = gpu_of(device);
    void *memory = NULL;
    cudaError_t status = cudaMalloc(&memory, bytes ? bytes : 1);
    if (status == cudaErrorMemoryAllocation) {
        error_write(error, "cannot allocate %zu MiB on GPU %d: is another program using it?",
                    bytes >> 20, gpu->index);
        return NULL;
    }
    gpu_ok(gpu, status, "allocating");
    gpu_zero(device, memory, bytes);
    if (gpu_result(gpu, error) == 0)
        return memory;
    gpu_release(device, memory);
    return NULL;
}

void gpu_release(struct device *device, void *memory)
{
    if (memory)
        gpu_ok(gpu_of(device), cudaFree(memory), "freeing");
}

void gpu_zero(struct device *device, void *memory, size_t bytes)
{
    struct gpu *gpu = gpu_of(device);
    if (!gpu->failed && bytes)
        gpu_ok(gpu, cudaMemsetAsync(memory, 0, bytes, gpu->stream), "zeroing");
}

static void copy(struct gpu *gpu, void *to, const void *from, size_t bytes,
                 enum cudaMemcpyKind direction)
{
    if (!gpu->failed && bytes)
        gpu_ok(gpu, cudaMemcpyAsync(to, from, bytes, direction, gpu->stream), "copying");
}

/* CUDA has read memory that is not pinned by the time the call returns. */
void gpu_upload(struct device *device, void *memory, const void *host, size_t bytes)
{
    copy(gpu_of(device), memory, host, bytes, cudaMemcpyHostToDevice);
}

int gpu_download(struct device *device, void *host, const void *memory, size_t bytes,
                 struct error *error)
{
    struct gpu *gpu = gpu_of(device);
    copy(gpu, host, memory, bytes, cudaMemcpyDeviceToHost);
    if (!gpu->failed)
        gpu_ok(gpu, cudaStreamSynchronize(gpu->stream), "waiting for results");
    return gpu_result(gpu, error);
}

void gpu_copy(struct gpu *gpu, void *to, const void *from, size_t bytes)
{
    copy(gpu, to, from, bytes, cudaMemcpyDeviceToDevice);
}
