/* What the kernels share. Most give each row a block, and each thread eight neighbouring elements
 * at a time, which in bf16 are one 16-byte access. */
#pragma once

#include <cuda_bf16.h>

#include "trainer/cuda/gpu.h"

#define DEVICE static __device__ __forceinline__
#define KERNEL static __global__ void

enum { WARP = 32, BLOCK = 256, BLOCKS_PER_MULTIPROCESSOR = 8 };

typedef uint16_t bf16;

struct eight {
    float at[8];
};

#define FOR_EACH_EIGHT(column, columns)                                                            \
    for (int column = 8 * threadIdx.x; column < (columns); column += 8 * blockDim.x)
#define FOR_COUNT(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define FOR_EIGHT(i) FOR_COUNT (i, 8)

DEVICE float dot(eight a, eight b)
{
    float sum = 0;
    FOR_EIGHT (i)
        sum += a.at[i] * b.at[i];
    return sum;
}

DEVICE eight splat(float value)
{
    return {{value, value, value, value, value, value, value, value}};
}

DEVICE eight operator*(eight a, eight b)
{
    FOR_EIGHT (i)
        a.at[i] *= b.at[i];
    return a;
}

DEVICE eight operator+(eight a, eight b)
{
    FOR_EIGHT (i)
        a.at[i] += b.at[i];
    return a;
}

DEVICE float value_of(float element)
{
    return element;
}

DEVICE float value_of(bf16 element)
{
    return bf16_to_float(element);
}

DEVICE eight load(const float *from)
{
    float4 low = ((const float4 *)from)[0], high = ((const float4 *)from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE eight unpack(uint4 bits)
{
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    eight values;
    FOR_EIGHT (i)
        values.at[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    return values;
}

DEVICE eight load(const bf16 *from)
{
    return unpack(*(const uint4 *)from);
}

DEVICE void store(float *to, eight values)
{
    ((float4 *)to)[0] = {values.at[0], values.at[1], values.at[2], values.at[3]};
    ((float4 *)to)[1] = {values.at[4], values.at[5], values.at[6], values.at[7]};
}

DEVICE uint32_t bf16_pair(float low, float high)
{
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

DEVICE uint4 pack(eight values)
{
    return {bf16_pair(values.at[0], values.at[1]), bf16_pair(values.at[2], values.at[3]),
            bf16_pair(values.at[4], values.at[5]), bf16_pair(values.at[6], values.at[7])};
}

DEVICE void store(bf16 *to, eight values)
{
    *(uint4 *)to = pack(values);
}

/* What storing and loading would give. */
template <typename T> DEVICE eight as_stored(eight values)
{
    if (sizeof(T) == sizeof(bf16))
        FOR_EIGHT (i)
            values.at[i] = __uint_as_float(bf16_pair(0, values.at[i]));
    return values;
}

template <typename T> DEVICE constexpr element_type type_of()
{
    return sizeof(T) == sizeof(bf16) ? ELEMENT_BF16 : ELEMENT_F32;
}

template <typename T> DEVICE T *row_of(matrix of, int row)
{
    return (T *)of.data + (size_t)row * of.stride;
}

/* The row of this block. */
template <typename T> DEVICE T *own_row(matrix of)
{
    return row_of<T>(of, blockIdx.x);
}

template <typename Value, typename Combine> DEVICE Value over_warp(Value value, Combine combine)
{
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    return value;
}

/* Every thread of the block calls this, and each gets the same result. */
template <typename Value, typename Combine> DEVICE Value over_block(Value value, Combine combine)
{
    __shared__ Value of_warp[BLOCK / WARP];
    value = over_warp(value, combine);
    __syncthreads(); /* an earlier call's results have been read */
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

template <typename Value> DEVICE Value block_sum(Value value)
{
    return over_block(value, [](Value a, Value b) { return a + b; });
}

template <typename Value> DEVICE Value block_max(Value value)
{
    return over_block(value, [](Value a, Value b) { return a > b ? a : b; });
}

#define TYPED(device, kernel) ((device)->type == ELEMENT_F32 ? kernel<float> : kernel<bf16>)

/* `threads` is a multiple of WARP, up to BLOCK. */
template <typename... Parameters, typename... Arguments>
static void launch(struct gpu *gpu, void (*kernel)(Parameters...), dim3 blocks, int threads,
                   Arguments... arguments)
{
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = dim3(threads);
    config.stream = gpu->stream;
    if (!gpu->failed && blocks.x > 0)
        gpu_ok(gpu, cudaLaunchKernelEx(&config, kernel, arguments...), "starting a kernel");
}

/* As many blocks as run at once. */
static inline int wide_grid(const struct gpu *gpu)
{
    return BLOCKS_PER_MULTIPROCESSOR * gpu->multiprocessors;
}

static inline int threads_for(struct gpu *gpu, int columns)
{
    if (columns % 8)
        gpu_fail(gpu, "the model has a width of %d, and on a GPU it must be a multiple of 8",
                 columns);
    return smaller(round_up(columns / 8, WARP), BLOCK);
}

/* A block for each row of `shape`. */
template <typename... Parameters, typename... Arguments>
static void launch_rows(struct gpu *gpu, void (*kernel)(Parameters...), matrix shape,
                        Arguments... arguments)
{
    launch(gpu, kernel, dim3(shape.rows), threads_for(gpu, shape.columns), arguments...);
}
