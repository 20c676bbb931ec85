/* Measuring a matrix before rounding it would read it twice. So one kernel rounds it with a scale
 * guessed from last time, and measures on the way. A second does it again if the guess was bad.
 *
 * Scales are powers of two, so they decide nothing but which elements are too small to keep. */
#include "trainer/cuda/fp8.h"

#include <cuda_fp8.h>

#include "trainer/cuda/kernel.cuh"

struct rounding {
    matrix from, to;
    fp8_form form;
    float *scale;
    /* The least scales that fit. Three cells take turns, so that no kernel both reads and clears
     * one. */
    const float *last_need;
    float *need, *next_need;
};

/* How far a guess may be above the need. E4M3 has no range to spare. */
template <bool wide_range> DEVICE float slack()
{
    return wide_range ? 64 : 1;
}

template <bool wide_range> DEVICE float guess(const rounding &job)
{
    return *job.last_need * (wide_range ? 8 : 1);
}

/* Sizes are compared by their bits, among which a NaN is the largest. */
DEVICE uint32_t size_bits(float value)
{
    return __float_as_uint(value) & 0x7fffffff;
}

DEVICE uint32_t up_to_power_of_two(uint32_t bits)
{
    const uint32_t exponent = 0x7f800000, fraction = 0x007fffff;
    return bits >= exponent ? bits : (bits + fraction) & exponent;
}

template <bool wide_range> DEVICE void store_fp8(uint8_t *to, eight values)
{
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = __nv_cvt_float2_to_fp8x2({values.at[2 * i], values.at[2 * i + 1]},
                                            __NV_SATFINITE, wide_range ? __NV_E5M2 : __NV_E4M3);
    *(uint2 *)to = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

/* Returns the bits of this thread's largest size. The last rows go first: the op before has left
 * them in the cache, and the product after starts with the first. */
template <bool wide_range> DEVICE uint32_t round_rows(const rounding &job, float scale)
{
    float inverse = 1 / scale;
    float balance = job.form.tail_scale ? *job.form.tail_scale / *job.form.head_scale : 1;
    uint32_t largest = 0;
    for (int row = job.from.rows - 1 - blockIdx.x; row >= 0; row -= gridDim.x) {
        FOR_EACH_EIGHT (column, job.from.columns) {
            eight values = load(row_of<bf16>(job.from, row) + column);
            if (column >= job.form.tail)
                values = values * splat(balance);
            FOR_EIGHT (i)
                largest = max(largest, size_bits(values.at[i]));
            store_fp8<wide_range>(row_of<uint8_t>(job.to, row) + column, values * splat(inverse));
        }
    }
    return largest;
}

template <bool wide_range> KERNEL fp8_try(rounding job)
{
    const float largest_fp8 = wide_range ? 57344 : 448, least_size = 1e-24f; /* for all zeros */
    uint32_t largest = block_max(round_rows<wide_range>(job, guess<wide_range>(job)));
    float size = __uint_as_float(max(largest, size_bits(least_size)));
    if (threadIdx.x == 0)
        atomicMax((uint32_t *)job.need, up_to_power_of_two(size_bits(size / largest_fp8)));
}

template <bool wide_range> KERNEL fp8_settle(rounding job)
{
    float need = *job.need, tried = guess<wide_range>(job);
    bool was_good = need <= tried && tried <= need * slack<wide_range>();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *job.scale = was_good ? tried : need;
        *job.next_need = 0;
    }
    if (!was_good)
        round_rows<wide_range>(job, need);
}

void gpu_fp8_round(struct gpu *gpu, matrix from, fp8_form form, fp8_scale *scale, matrix to)
{
    if (from.rows == 0)
        return;
    float *needs = scale->cells + 1;
    int last = scale->turn, now = (last + 1) % 3, next = (last + 2) % 3;
    scale->turn = now;
    rounding job = {from, to, form, scale->cells, needs + last, needs + now, needs + next};
    dim3 blocks(smaller(from.rows, gpu->wide_grid));
    int threads = threads_for(gpu, from.columns);
    launch(gpu, form.wide_range ? fp8_try<true> : fp8_try<false>, blocks, threads, job);
    launch(gpu, form.wide_range ? fp8_settle<true> : fp8_settle<false>, blocks, threads, job);
}

/* A thread takes eight rows of one column. */
KERNEL fp8_transpose(matrix from, matrix to)
{
    int first = 8 * blockIdx.x, column = blockIdx.y * BLOCK + threadIdx.x;
    if (column >= from.columns)
        return;
    uint64_t bytes = 0;
    FOR_EIGHT (i)
        bytes |= (uint64_t)row_of<uint8_t>(from, first + i)[column] << 8 * i;
    *(uint64_t *)(row_of<uint8_t>(to, column) + first) = bytes;
}

void gpu_fp8_transpose(struct gpu *gpu, matrix from, matrix to)
{
    dim3 blocks(from.rows / 8, round_up(from.columns, BLOCK) / BLOCK);
    launch(gpu, fp8_transpose, blocks, BLOCK, from, to);
}
