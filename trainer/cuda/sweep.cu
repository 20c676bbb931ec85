/* A block takes a strip of columns down a band of rows, a tile of 16 rows at a time, and each warp
 * 64 of those columns. A sum does not care in which order its terms come, so the eight neighbours
 * that a lane loads go to the tensor cores as they are, with the other operand in the same order.
 *
 * Each strip gives partial sums across its columns, and each band down its rows. A second kernel
 * adds them up, in a fixed order. */
#include "trainer/cuda/sweep.h"

#include "trainer/cuda/fp8.cuh"
#include "trainer/cuda/instructions.cuh"
#include "trainer/cuda/source.cuh"

/* A lane has a vector in each half of the tile's rows and in each of its warp's patches. */
enum { TILE_ROWS = 16, HALVES = 2, PATCHES = 2, PATCH_COLUMNS = 32, WARPS = BLOCK / WARP };
enum { STRIP_COLUMNS = WARPS * PATCHES * PATCH_COLUMNS };
/* So that the selfcheck's small matrices have several tiles to a block, as large ones do. */
enum { LEAST_BAND_ROWS = 4 * TILE_ROWS };
static_assert(TILE_ROWS * SWEEP_RANK == BLOCK, "a thread adds up one of a tile's sums");

struct partial_sums {
    int first_strip, strips;
    float *across; /* [strips, rows, SWEEP_RANK] */
    float *down;   /* [bands, SWEEP_RANK, columns] */
};

struct sweep_job : sweep {
    int rows, bands, band_rows;
    partial_sums sums[SWEEP_MAX_STRANDS];
};

/* What a block works on, from one lane's view. */
struct lane_place {
    int first_strand, strip;
    int row, pair; /* in a block of 8 x 8 */
    int column, columns, first_column;
};

DEVICE lane_place find_place(const sweep_job &job)
{
    lane_place at = {};
    for (int s = 1; s < job.strand_count; s++)
        if (job.sums[s].first_strip > 0 && job.sums[s].first_strip <= (int)blockIdx.x)
            at.first_strand = s;
    at.strip = blockIdx.x - job.sums[at.first_strand].first_strip;
    at.row = threadIdx.x % WARP / 4;
    at.pair = threadIdx.x % 4;
    at.column =
        at.strip * STRIP_COLUMNS + threadIdx.x / WARP * PATCHES * PATCH_COLUMNS + 8 * at.pair;
    at.columns = job.strands[at.first_strand].columns;
    at.first_column = job.strands[at.first_strand].first;
    return at;
}

typedef uint4 tile[HALVES][PATCHES];

/* Calls visit(half, patch, row, column) for those of this lane's vectors that are in the matrix. */
template <typename Visit> DEVICE void walk_tile(lane_place at, int top, int end, Visit visit)
{
    FOR_COUNT (half, HALVES) {
        FOR_COUNT (patch, PATCHES) {
            int row = top + 8 * half + at.row, column = at.column + patch * PATCH_COLUMNS;
            if (row < end && column < at.columns)
                visit(half, patch, row, at.first_column + column);
        }
    }
}

template <int count>
DEVICE void read_tiles(const sweep_job &job, lane_place at, int top, int end, tile (&read)[count])
{
    FOR_COUNT (i, count) {
        matrix from = job.source.reads[i];
        FOR_COUNT (vector, HALVES * PATCHES)
            read[i][vector / PATCHES][vector % PATCHES] = {};
        walk_tile(at, top, end, [&](int half, int patch, int row, int column) {
            read[i][half][patch] = *(const uint4 *)(row_of<bf16>(from, row) + column);
        });
        walk_tile(at, top + TILE_ROWS, end, [&](int, int, int row, int column) {
            prefetch(row_of<bf16>(from, row) + column);
        });
    }
}

/* The sources make zeros of zeros, which is what lies outside the matrix. */
template <typename Source, bool backward, bool rounds>
DEVICE void make_tiles(const sweep_job &job, lane_place at, int top, int end,
                       const tile (&read)[Source::READ], tile (&made)[Source::MADE],
                       rounder &rounding)
{
    FOR_COUNT (half, HALVES) {
        FOR_COUNT (patch, PATCHES) {
            eight in[Source::READ], out[Source::MADE];
            FOR_COUNT (i, Source::READ)
                in[i] = unpack(read[i][half][patch]);
            Source::make(in, out);
            FOR_COUNT (i, Source::MADE)
                made[i][half][patch] = Source::READ == 1 ? read[0][half][patch] : pack(out[i]);
            int row = top + 8 * half + at.row, column = at.column + patch * PATCH_COLUMNS;
            if (row >= end || column >= at.columns)
                continue;
            FOR_COUNT (i, Source::KEPT) {
                int place = at.first_column + i * at.columns + column;
                if (rounds)
                    fp8_store(rounding, backward, row_of<uint8_t>(job.rounding.to, row) + place,
                              out[i]);
                else if (Source::READ > 1)
                    *(uint4 *)(row_of<bf16>(job.made, row) + place) = made[i][half][patch];
            }
        }
    }
}

/* As a tile whose rows are ranks. */
DEVICE void read_weights(const strand &of, lane_place at, tile &weights)
{
    FOR_COUNT (vector, HALVES * PATCHES)
        weights[vector / PATCHES][vector % PATCHES] = {};
    walk_tile(at, 0, of.rank, [&](int half, int patch, int rank, int column) {
        const bf16 *first = (const bf16 *)of.weights + (size_t)rank * of.weight_steps.rank +
                            (size_t)(column - at.first_column) * of.weight_steps.column;
        eight values;
        FOR_EIGHT (i)
            values.at[i] = value_of(first[(size_t)i * of.weight_steps.column]);
        weights[half][patch] = pack(values);
    });
}

/* `sums` is [halves of the rank, TILE_ROWS, 8], in which lanes write to different banks. */
DEVICE void multiply_across(const tile &values, const tile &weights, float *sums)
{
    FOR_COUNT (half, HALVES) {
        float own[4] = {};
        FOR_COUNT (patch, PATCHES) {
            uint4 top = values[0][patch], bottom = values[1][patch], by = weights[half][patch];
            warp_multiply(own, {top.x, bottom.x, top.y, bottom.y}, {by.x, by.y});
            warp_multiply(own, {top.z, bottom.z, top.w, bottom.w}, {by.z, by.w});
        }
        float2 *pairs = (float2 *)sums + 2 * half * WARP + threadIdx.x % WARP;
        pairs[0] = {own[0], own[1]};
        pairs[WARP] = {own[2], own[3]};
    }
}

DEVICE void write_across(const sweep_job &job, const partial_sums &to, lane_place at, int top,
                         const float (&of_warp)[WARPS][BLOCK])
{
    float sum = 0;
    FOR_COUNT (warp, WARPS)
        sum += of_warp[warp][threadIdx.x];
    int row = top + threadIdx.x / 8 % TILE_ROWS;
    int rank = threadIdx.x / (8 * TILE_ROWS) * 8 + threadIdx.x % 8;
    if (row < job.rows)
        to.across[((size_t)at.strip * job.rows + row) * SWEEP_RANK + rank] = sum;
}

/* A tile's rows of `low`, in blocks that go across first. */
DEVICE uint4 read_low(const strand &of, lane_place at, int top, int end)
{
    uint32_t words[4];
    FOR_COUNT (block, 4) {
        int row = top + block / 2 * 8 + at.row, rank = block % 2 * 8 + 2 * at.pair;
        words[block] =
            row < end && rank < of.rank ? *(const uint32_t *)(row_of<bf16>(of.low, row) + rank) : 0;
    }
    return {words[0], words[1], words[2], words[3]};
}

/* For each of a vector's words: its two columns at the lane's rank, and then at that rank + 8. */
typedef float down_sums[PATCHES][4][4];

DEVICE void multiply_down(const tile &values, uint4 low, down_sums &sums)
{
    uint4 turned = {warp_transpose(low.x), warp_transpose(low.y), warp_transpose(low.z),
                    warp_transpose(low.w)};
    FOR_COUNT (patch, PATCHES) {
        uint4 top = values[0][patch], bottom = values[1][patch];
        const uint2 words[] = {
            {top.x, bottom.x}, {top.y, bottom.y}, {top.z, bottom.z}, {top.w, bottom.w}};
        FOR_COUNT (word, 4)
            warp_multiply(sums[patch][word], turned,
                          {warp_transpose(words[word].x), warp_transpose(words[word].y)});
    }
}

DEVICE void write_down(const partial_sums &to, lane_place at, const down_sums &sums)
{
    walk_tile(at, 0, SWEEP_RANK, [&](int half, int patch, int rank, int column) {
        eight values;
        FOR_EIGHT (i)
            values.at[i] = sums[patch][i / 2][2 * half + i % 2];
        size_t row = blockIdx.y * SWEEP_RANK + rank;
        store(to.down + row * at.columns + (column - at.first_column), values);
    });
}

/* The first `across` strands have a result, and the first `down` a gradient. */
template <typename Source, int across, int down, bool rounds>
KERNEL __launch_bounds__(BLOCK, 1) sweep_strips(const __grid_constant__ sweep_job job)
{
    /* Tiles take turns with these, so that one barrier a tile is enough. */
    __shared__ __align__(8) float of_warp[2][across][WARPS][BLOCK];
    lane_place at = find_place(job);
    const strand *strands = job.strands + at.first_strand;
    const partial_sums *partial = job.sums + at.first_strand;
    int first = blockIdx.y * job.band_rows, end = min(first + job.band_rows, job.rows);
    tile weights[across], read[Source::READ], made[Source::MADE];
    down_sums sums[down ? down : 1] = {};
    rounder rounding = {rounds ? 1 / fp8_guess(job.rounding) : 0, 0};
    read_tiles(job, at, first, end, read);
    FOR_COUNT (s, across)
        read_weights(strands[s], at, weights[s]);
    for (int top = first, turn = 0; top < end; top += TILE_ROWS, turn ^= 1) {
        uint4 lows[down ? down : 1];
        FOR_COUNT (s, down)
            lows[s] = read_low(strands[s], at, top, end);
        make_tiles<Source, down != 0, rounds>(job, at, top, end, read, made, rounding);
        read_tiles(job, at, top + TILE_ROWS, end, read);
        FOR_COUNT (s, across)
            multiply_across(made[s % Source::MADE], weights[s],
                            of_warp[turn][s][threadIdx.x / WARP]);
        FOR_COUNT (s, down)
            multiply_down(made[s], lows[s], sums[s]);
        __syncthreads();
        FOR_COUNT (s, across)
            write_across(job, partial[s], at, top, of_warp[turn][s]);
    }
    FOR_COUNT (s, down)
        write_down(partial[s], at, sums[s]);
    if (rounds)
        fp8_tell_need(rounding, job.rounding);
}

DEVICE eight add_parts(const float *first, size_t step, int count)
{
    eight sum = {};
#pragma unroll 8
    for (int i = 0; i < count; i++)
        sum = sum + load(first + i * step);
    return sum;
}

DEVICE void finish_result(const sweep_job &job, int vector, rounder &rounding)
{
    int row = vector / (job.spare.columns / 8), column = vector % (job.spare.columns / 8) * 8;
    if (row >= job.rows)
        return;
    eight sum = {};
    for (int s = 0; s < job.strand_count; s++) {
        int rank = column - job.strands[s].low_column;
        if (job.strands[s].weights && rank >= 0 && rank < job.strands[s].rank)
            sum = add_parts(job.sums[s].across + (size_t)row * SWEEP_RANK + rank,
                            (size_t)job.rows * SWEEP_RANK, job.sums[s].strips);
    }
    store(row_of<bf16>(job.spare, row) + column, sum);
    if (column < job.low.columns)
        store(row_of<bf16>(job.low, row) + column, sum);
    if (job.rounding.to.data)
        fp8_store_tail(rounding, job.rounding, row, column, sum);
}

DEVICE void finish_gradient(const sweep_job &job, int s, int vector)
{
    const strand &of = job.strands[s];
    int rank = vector % SWEEP_RANK, column = vector / SWEEP_RANK * 8;
    if (rank >= of.rank || column >= of.columns)
        return;
    float *to = of.gradient + rank * of.gradient_steps.rank + column * of.gradient_steps.column;
    eight before;
    FOR_EIGHT (i)
        before.at[i] = to[i * of.gradient_steps.column];
    eight sum = add_parts(job.sums[s].down + rank * of.columns + column,
                          (size_t)SWEEP_RANK * of.columns, job.bands);
    FOR_EIGHT (i)
        to[i * of.gradient_steps.column] = before.at[i] + of.scale * sum.at[i];
}

KERNEL sweep_finish(const __grid_constant__ sweep_job job)
{
    int vector = blockIdx.x * blockDim.x + threadIdx.x;
    if (blockIdx.y > 0) {
        finish_gradient(job, blockIdx.y - 1, vector);
        return;
    }
    bool rounds = job.rounding.to.data;
    rounder rounding = {rounds ? 1 / fp8_guess(job.rounding) : 0, 0};
    finish_result(job, vector, rounding);
    if (rounds)
        fp8_tell_need(rounding, job.rounding);
}

typedef void (*sweep_kernel)(sweep_job);

template <bool rounds> static sweep_kernel kernel_for(const sweep *of)
{
    if (of->source.kind == SOURCE_SWIGLU)
        return sweep_strips<swiglu_source, 1, 0, rounds>;
    if (of->source.kind == SOURCE_SWIGLU_SLOPES)
        return sweep_strips<swiglu_slopes_source, 2, 3, rounds>;
    return of->backward            ? sweep_strips<plain_source, 1, 1, rounds>
           : of->strand_count == 1 ? sweep_strips<plain_source, 1, 0, rounds>
           : of->strand_count == 2 ? sweep_strips<plain_source, 2, 0, rounds>
                                   : sweep_strips<plain_source, 3, 0, rounds>;
}

size_t sweep_scratch_bytes(const struct gpu *gpu, const workload *workload)
{
    /* Each strand may end in a strip that is not full. A block of SwiGLU's slopes sums down all
     * three, and there is at most one block for each multiprocessor, or for each strip. */
    int strips = pieces_of(workload->widest_parts, STRIP_COLUMNS) + SWEEP_MAX_STRANDS - 1;
    size_t across = (size_t)strips * workload->rows;
    size_t down = (size_t)SWEEP_MAX_STRANDS * larger(strips, gpu->multiprocessors) * STRIP_COLUMNS;
    return (across + down) * SWEEP_RANK * sizeof(float) + 2 * SWEEP_MAX_STRANDS * 256;
}

void gpu_sweep(struct gpu *gpu, const sweep *sweep, struct block *scratch)
{
    sweep_job job = {*sweep, sweep->spare.rows, 0, 0, {}};
    if (job.rows == 0)
        return;
    bool side_by_side = job.backward && job.source.kind == SOURCE_PLAIN;
    int strips = 0, vectors = job.rows * job.spare.columns / 8;
    for (int s = 0; s < job.strand_count; s++) {
        partial_sums *sums = &job.sums[s];
        sums->first_strip = side_by_side ? strips : 0;
        sums->strips = pieces_of(job.strands[s].columns, STRIP_COLUMNS);
        strips = sums->first_strip + sums->strips;
    }
    int blocks = gpu->multiprocessors * (job.backward ? 1 : 2);
    job.band_rows = round_up(
        larger(pieces_of(job.rows, larger(blocks / strips, 1)), LEAST_BAND_ROWS), TILE_ROWS);
    job.bands = pieces_of(job.rows, job.band_rows);
    for (int s = 0; s < job.strand_count; s++) {
        size_t columns = job.backward ? job.strands[s].columns : 0;
        size_t rows = job.strands[s].weights ? job.rows : 0;
        partial_sums *sums = &job.sums[s];
        size_t bytes = SWEEP_RANK * sizeof(float);
        sums->across = (float *)block_array(scratch, sums->strips * rows, bytes);
        sums->down = (float *)block_array(scratch, job.bands * columns, bytes);
        vectors = larger(vectors, (int)columns / 8 * SWEEP_RANK);
    }
    if (!gpu_scratch_fits(gpu, scratch))
        return;
    launch(gpu, job.rounding.to.data ? kernel_for<true>(sweep) : kernel_for<false>(sweep),
           dim3(strips, job.bands), BLOCK, job);
    const int threads = 2 * WARP; /* small blocks spread the little work */
    launch(gpu, sweep_finish,
           dim3(pieces_of(vectors, threads), 1 + (job.backward ? job.strand_count : 0)), threads,
           job);
}
