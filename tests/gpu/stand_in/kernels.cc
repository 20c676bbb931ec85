/* The backend's kernels, compiled for the CPU with what nvcc would provide. */
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "tests/gpu/stand_in/stand_in.h"
#include "trainer/ops/element.h"

#undef __shared__
#define __shared__ static
#define __syncthreads wait_for_block
#define __float_as_uint float_to_bits
#define __uint_as_float float_from_bits
#define rsqrtf(x) (1 / sqrtf(x))

using std::max;
using std::min;

template <typename Value> static Value __shfl_xor_sync(unsigned lanes, Value value, int distance)
{
    static Value offered[32];
    REQUIRE(lanes == 0xffffffff);
    offered[threadIdx.x % 32] = value;
    wait_for_warp();
    value = offered[threadIdx.x % 32 ^ distance];
    wait_for_warp();
    return value;
}

static void atomicAdd(double *to, double value)
{
    *to += value;
}

static void atomicMax(uint32_t *to, uint32_t value)
{
    *to = max(*to, value);
}

template <typename Kernel, typename... Arguments>
static cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, Kernel kernel,
                                      Arguments... arguments)
{
    dim3 blocks = config->gridDim, threads = config->blockDim;
    enqueue(config->stream, [=] { run_grid(blocks, threads, [&] { kernel(arguments...); }); });
    return cudaSuccess;
}

#include "trainer/cuda/attention_kernels.cu"
#include "trainer/cuda/elementwise.cu"
#include "trainer/cuda/fp8.cu"
#include "trainer/cuda/learning.cu"
#include "trainer/cuda/linear_kernels.cu"
#include "trainer/cuda/norms.cu"
