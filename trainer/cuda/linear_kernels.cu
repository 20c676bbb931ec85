#include "trainer/cuda/linear_kernels.h"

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
    launch(gpu, TYPED(&gpu->device, pieces_set), dim3(wide_grid(gpu)), BLOCK, pieces, values);
}

KERNEL pieces_add(adapter_pieces pieces, float *gradients)
{
    walk(pieces, [=](adapter_piece piece, size_t in_adapter, size_t in_matrix) {
        gradients[in_adapter] += piece.scale * ((const float *)piece.matrix.data)[in_matrix];
    });
}

void gpu_pieces_add(struct gpu *gpu, adapter_pieces pieces, float *gradients)
{
    launch(gpu, pieces_add, dim3(wide_grid(gpu)), BLOCK, pieces, gradients);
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
