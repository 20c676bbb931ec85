/* The CUDA backend's table, and the choice and opening of its GPU. */
#include <stdio.h>
#include <stdlib.h>

#include "trainer/cuda/attention.h"
#include "trainer/cuda/linear.h"
#include "trainer/cuda/loader.h"
#include "trainer/cuda/nccl_comm.h"
#include "trainer/cuda/product.h"
#include "trainer/cuda/rows.h"

enum { LEAST_CAPABILITY = 80, LEAST_FP8_CAPABILITY = 89 };
/* Products of this many rows run at full speed, and Llama-3-8B then fits in 30 GiB. */
enum { BEST_ROWS = 4096, BEST_LOGIT_ROWS = 2048 };
/* Kept out of the plan, for the kernels that the libraries load on first use. */
static const size_t headroom_bytes = (size_t)1536 << 20;

static int explain_no_gpu(cudaError_t status, struct error *error)
{
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0)
        return error_set(error, "no NVIDIA driver was found (libcuda.so.1)");
    if (status == cudaErrorInsufficientDriver)
        return error_set(error,
                         "the NVIDIA driver is for CUDA %d.%d, and this build is for CUDA %d: "
                         "update the driver, or build with its toolkit (configure --with-cuda=DIR)",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return error_set(error, "CUDA: %s", cudaGetErrorString(status));
}

/* Returns the index. A rank that sees one GPU has been given that one. Counting opens none. */
static int choose_gpu(const struct device_request *request, struct error *error)
{
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess)
        return explain_no_gpu(status, error);
    if (count > 1 && request->local_rank >= count)
        return error_set(error, "local rank %d has no GPU: this machine shows %d",
                         request->local_rank, count);
    return count > 1 ? request->local_rank : 0;
}

static void identify(struct gpu *gpu)
{
    struct cudaDeviceProp properties;
    if (!gpu_ok(gpu, cudaGetDeviceProperties(&properties, gpu->index), "asking what it is"))
        return;
    snprintf(gpu->device.name, sizeof gpu->device.name, "%.127s", properties.name);
    gpu->capability = 10 * properties.major + properties.minor;
    gpu->multiprocessors = properties.multiProcessorCount;
    int least = gpu->fp8 ? LEAST_FP8_CAPABILITY : LEAST_CAPABILITY;
    if (gpu->capability < least)
        gpu_fail(gpu, "%s has compute capability %d.%d, and %s needs %d.%d or more",
                 gpu->device.name, properties.major, properties.minor,
                 gpu->fp8 ? "--dtype fp8" : "training", least / 10, least % 10);
}

static void start(struct gpu *gpu)
{
    if (gpu->failed || !gpu_ok(gpu, cudaSetDevice(gpu->index), "opening it") ||
        !gpu_ok(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking), "opening it"))
        return;
    gpu->products = products_create(gpu);
    gpu->attender = attender_create(gpu);
    gpu->loader = loader_create(gpu);
    size_t free_bytes = 0, all_bytes;
    gpu_ok(gpu, cudaMalloc((void **)&gpu->partial_sums, GPU_PARTIAL_SUMS * sizeof(double)),
           "opening it");
    gpu_ok(gpu, cudaMemGetInfo(&free_bytes, &all_bytes), "opening it");
    gpu->device.free_bytes = free_bytes > headroom_bytes ? free_bytes - headroom_bytes : 0;
}

static void close_device(struct device *device)
{
    struct gpu *gpu = gpu_of(device);
    attender_destroy(gpu);
    loader_destroy(gpu);
    products_destroy(gpu);
    gpu_release(device, gpu->partial_sums);
    gpu_release(device, gpu->scratch);
    if (gpu->stream)
        cudaStreamDestroy(gpu->stream);
    free(gpu);
}

static struct device *open_device(const struct device_request *request, struct error *error)
{
    int index = choose_gpu(request, error);
    if (index < 0)
        return NULL;
    struct gpu *gpu = xcalloc(1, sizeof *gpu);
    gpu->device =
        (struct device){.ops = &ddlora_backend,
                        .type = request->precision == PRECISION_F32 ? ELEMENT_F32 : ELEMENT_BF16,
                        .best_rows = BEST_ROWS,
                        .best_logit_rows = BEST_LOGIT_ROWS};
    gpu->index = index;
    gpu->fp8 = request->precision == PRECISION_FP8;
    identify(gpu);
    start(gpu);
    if (gpu_result(gpu, error) == 0)
        return &gpu->device;
    close_device(&gpu->device);
    return NULL;
}

static size_t scratch_bytes(struct gpu *gpu, const struct workload *workload)
{
    size_t linear = gpu_linear_scratch_bytes(gpu, workload);
    size_t attention = gpu_attention_scratch_bytes(gpu, workload);
    return linear > attention ? linear : attention;
}

static size_t workspace_bytes(struct device *device, const struct workload *workload)
{
    return scratch_bytes(gpu_of(device), workload) + gpu_attention_own_bytes(workload);
}

static int reserve(struct device *device, const struct workload *workload, struct error *error)
{
    struct gpu *gpu = gpu_of(device);
    if (gpu_attention_reserve(gpu, workload, error) < 0)
        return -1;
    size_t bytes = scratch_bytes(gpu, workload);
    gpu_release(device, gpu->scratch);
    gpu->scratch = gpu_allocate(device, bytes, error);
    gpu->scratch_bytes = gpu->scratch ? bytes : 0;
    return gpu->scratch ? 0 : -1;
}

const struct backend ddlora_backend = {
    .version = BACKEND_VERSION,
    .name = "cuda",
    .comm = &nccl_comm,
    .open = open_device,
    .close = close_device,
    .allocate = gpu_allocate,
    .release = gpu_release,
    .zero = gpu_zero,
    .upload = gpu_upload,
    .download = gpu_download,
    .workspace_bytes = workspace_bytes,
    .reserve = reserve,
    .linear_needs = gpu_linear_needs,
    .linear_create = gpu_linear_create,
    .linear_destroy = gpu_linear_destroy,
    .linear_refresh = gpu_linear_refresh,
    .linear_forward = gpu_linear_forward,
    .linear_backward = gpu_linear_backward,
    .linear_backward_a = gpu_linear_backward_a,
    .embed = gpu_embed,
    .gather = gpu_gather,
    .norm_forward = gpu_norm_forward,
    .norm_backward = gpu_norm_backward,
    .rope = gpu_rope,
    .attention_forward = gpu_attention_forward,
    .attention_backward = gpu_attention_backward,
    .swiglu_forward = gpu_swiglu_forward,
    .swiglu_backward = gpu_swiglu_backward,
    .gated_forward = gpu_gated_forward,
    .gated_backward = gpu_gated_backward,
    .cross_entropy = gpu_cross_entropy,
    .layer_norm_forward = gpu_layer_norm_forward,
    .layer_norm_backward = gpu_layer_norm_backward,
    .qk_norm_forward = gpu_qk_norm_forward,
    .qk_norm_backward = gpu_qk_norm_backward,
    .activate = gpu_activate,
    .gelu_backward = gpu_gelu_backward,
    .add = gpu_add,
    .squared_error = gpu_squared_error,
    .sum_squares = gpu_sum_squares,
    .adamw = gpu_adamw,
};
