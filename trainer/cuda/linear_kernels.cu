#include "trainer/cuda/linear_kernels.h"

#include <cuda_fp8.h>

#include "trainer/cuda/kernel.cuh"

DEVICE eight load_f16(const uint16_t *from)
{
    uint4 bits = *(const uint4 *)from;
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    eight values;
    FOR_EIGHT (i)
        values.at[i] = f16_to_float((uint16_t)(pairs[i / 2] >> i % 2 * 16));
    return values;
}

template <typename T> KERNEL convert(host_array from, matrix to)
{
    FOR_EACH_EIGHT (column, to.columns) {
        size_t at = (size_t)blockIdx.x * to.columns + column;
        store(own_row<T>(to) + column,
              from.type == ELEMENT_F32    ? load((const float *)from.data + at)
              : from.type == ELEMENT_BF16 ? load((const bf16 *)from.data + at)
                                          : load_f16((const uint16_t *)from.data + at));
    }
}

void gpu_convert(struct gpu *gpu, host_array from, matrix to)
{
    launch_rows(gpu, TYPED(&gpu->device, convert), to, from, to);
}

/* Calls visit(piece, index in the adapter, index in the matrix) for a share of each piece. */
template <typename Visit> DEVICE void walk(const adapter_pieces &pieces, Visit visit)
{
#pragma unroll
    for (int p = 0; p < (int)COUNT_OF(pieces.of); p++) {
        adapter_piece piece = pieces.of[p];
        unsigned columns = piece.matrix.columns;
        unsigned count = p < pieces.count ? piece.matrix.rows * columns : 0;
        for (unsigned i = blockIdx.x * BLOCK + threadIdx.x; i < count; i += gridDim.x * BLOCK)
            visit(piece, piece.at + i, (size_t)(i / columns) * piece.matrix.stride + i % columns);
    }
}

template <typename T> KERNEL pieces_set(adapter_pieces pieces, const float *values)
{
    walk(pieces, [=](adapter_piece piece, size_t in_adapter, size_t in_matrix) {
        element_set(piece.matrix.data, type_of<T>(), in_matrix, piece.scale * values[in_adapter]);
    });
}

void gpu_pieces_set(struct gpu *gpu, adapter_pieces pieces, const float *values)
{
    launch(gpu, TYPED(&gpu->device, pieces_set), dim3(gpu->wide_grid), BLOCK, pieces, values);
}

KERNEL pieces_add(adapter_pieces pieces, float *gradients)
{
    walk(pieces, [=](adapter_piece piece, size_t in_adapter, size_t in_matrix) {
        gradients[in_adapter] += piece.scale * ((const float *)piece.matrix.data)[in_matrix];
    });
}

void gpu_pieces_add(struct gpu *gpu, adapter_pieces pieces, float *gradients)
{
    launch(gpu, pieces_add, dim3(gpu->wide_grid), BLOCK, pieces, gradients);
}

template <typename T> KERNEL drop(matrix from, dropout how, bool adds, matrix to)
{
    uint64_t key = how.row_keys[blockIdx.x];
    FOR_EACH_EIGHT (column, from.columns) {
        eight in = load(own_row<T>(from) + column);
        eight out = adds ? load(own_row<T>(to) + column) : eight{};
        FOR_EIGHT (i)
            out.at[i] += in.at[i] * dropout_factor(key, how.adapter_id, column + i, how.rate);
        store(own_row<T>(to) + column, out);
    }
}

void gpu_drop(struct gpu *gpu, matrix from, dropout how, bool adds, matrix to)
{
    launch_rows(gpu, TYPED(&gpu->device, drop), from, from, how, adds, to);
}

DEVICE eight load_balanced(matrix from, fp8_form form, int row, int column)
{
    eight values = load(row_of<bf16>(from, row) + column);
    if (form.tail_scale && column >= form.tail)
        return values * splat(*form.tail_scale / *form.head_scale);
    return values;
}

/* Sizes are compared by their bits, among which a NaN is the largest. */
DEVICE uint32_t size_bits(float value)
{
    return __float_as_uint(value) & 0x7fffffff;
}

KERNEL fp8_measure(matrix from, fp8_form form)
{
    const float largest_e4m3 = 448, largest_e5m2 = 57344, least_size = 1e-24f;
    uint32_t largest = size_bits(least_size); /* so that zeros have a scale too */
    for (int row = blockIdx.x; row < from.rows; row += gridDim.x) {
        FOR_EACH_EIGHT (column, from.columns) {
            eight values = load_balanced(from, form, row, column);
            FOR_EIGHT (i)
                largest = max(largest, size_bits(values.at[i]));
        }
    }
    float size = __uint_as_float(block_max(largest));
    if (threadIdx.x == 0)
        atomicMax((uint32_t *)form.scale,
                  size_bits(size / (form.wide_range ? largest_e5m2 : largest_e4m3)));
}

void gpu_fp8_measure(struct gpu *gpu, matrix from, fp8_form form)
{
    gpu_zero(&gpu->device, form.scale, sizeof *form.scale);
    launch(gpu, fp8_measure, dim3(smaller(from.rows, gpu->wide_grid)),
           threads_for(gpu, from.columns), from, form);
}

DEVICE void store_fp8(uint8_t *to, eight values, float factor, __nv_fp8_interpretation_t kind)
{
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = __nv_cvt_float2_to_fp8x2(
            {values.at[2 * i] * factor, values.at[2 * i + 1] * factor}, __NV_SATFINITE, kind);
    *(uint2 *)to = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

/* The last rows go first, since they are what measuring has left in the cache. */
template <__nv_fp8_interpretation_t kind> KERNEL fp8_round(matrix from, fp8_form form, matrix to)
{
    int row = from.rows - 1 - blockIdx.x;
    float inverse = 1 / *form.scale;
    FOR_EACH_EIGHT (column, from.columns) {
        eight values = load_balanced(from, form, row, column);
        store_fp8(row_of<uint8_t>(to, row) + column, values, inverse, kind);
    }
}

void gpu_fp8_round(struct gpu *gpu, matrix from, fp8_form form, matrix to)
{
    launch_rows(gpu, form.wide_range ? fp8_round<__NV_E5M2> : fp8_round<__NV_E4M3>, from, from,
                form, to);
}

/* A thread takes eight rows of one column. */
KERNEL fp8_transpose(matrix from, const float *scale, matrix to)
{
    int first = 8 * blockIdx.x, column = blockIdx.y * BLOCK + threadIdx.x;
    if (column >= from.columns)
        return;
    eight values;
    FOR_EIGHT (i)
        values.at[i] = value_of(row_of<bf16>(from, first + i)[column]);
    store_fp8(row_of<uint8_t>(to, column) + first, values, 1 / *scale, __NV_E4M3);
}

void gpu_fp8_transpose(struct gpu *gpu, matrix from, const float *scale, matrix to)
{
    dim3 blocks(from.rows / 8, round_up(from.columns, BLOCK) / BLOCK);
    launch(gpu, fp8_transpose, blocks, BLOCK, from, scale, to);
}
