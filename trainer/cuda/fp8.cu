#include "trainer/cuda/fp8.cuh"

#include "trainer/cuda/source.cuh"

fp8_rounding fp8_rounding_next(fp8_scale *scale, matrix to)
{
    float *needs = scale->cells + 1;
    int last = scale->turn, now = (last + 1) % 3, next = (last + 2) % 3;
    if (to.rows)
        scale->turn = now;
    return {to, false, {}, nullptr, nullptr, scale->cells, needs + last, needs + now, needs + next};
}

/* The last rows go first: the op before has left them in the cache, and the product after starts
 * with the first. */
template <typename Source>
DEVICE rounder round_rows(const source &from, const fp8_rounding &job, float scale)
{
    rounder self = {1 / scale, 0};
    int columns = from.reads[0].columns;
    for (int row = job.to.rows - 1 - blockIdx.x; row >= 0; row -= gridDim.x) {
        FOR_EACH_EIGHT (column, columns) {
            eight read[Source::READ], made[Source::MADE];
            FOR_COUNT (i, Source::READ)
                read[i] = load(row_of<bf16>(from.reads[i], row) + column);
            Source::make(read, made);
            FOR_COUNT (i, Source::KEPT)
                fp8_store(self, job.wide_range, row_of<uint8_t>(job.to, row) + i * columns + column,
                          made[i]);
        }
        FOR_EACH_EIGHT (column, job.tail.columns)
            fp8_store_tail(self, job, row, column, load(row_of<bf16>(job.tail, row) + column));
    }
    return self;
}

KERNEL fp8_try(source from, fp8_rounding job)
{
    fp8_tell_need(round_rows<plain_source>(from, job, fp8_guess(job)), job);
}

/* A good guess is made again next time, or a size near a power of two would often miss. The blocks
 * that read the need after it has been replaced come to the same verdict. */
template <typename Source> KERNEL fp8_settle(source from, fp8_rounding job)
{
    float need = *job.need, tried = fp8_guess(job);
    bool was_good = need <= tried && tried <= need * (job.wide_range ? 64 : 2);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *job.scale = was_good ? tried : need;
        *job.need = was_good ? *job.last_need : need;
        *job.next_need = 0;
    }
    if (!was_good)
        round_rows<Source>(from, job, need);
}

static void launch_rounding(struct gpu *gpu, void (*kernel)(source, fp8_rounding), source from,
                            fp8_rounding job)
{
    launch(gpu, kernel, dim3(smaller(job.to.rows, wide_grid(gpu))),
           threads_for(gpu, from.reads[0].columns), from, job);
}

void gpu_fp8_try(struct gpu *gpu, matrix from, fp8_rounding rounding)
{
    launch_rounding(gpu, fp8_try, source_plain(from), rounding);
}

void gpu_fp8_settle(struct gpu *gpu, source from, fp8_rounding rounding)
{
    launch_rounding(gpu,
                    from.kind == SOURCE_PLAIN    ? fp8_settle<plain_source>
                    : from.kind == SOURCE_SWIGLU ? fp8_settle<swiglu_source>
                                                 : fp8_settle<swiglu_slopes_source>,
                    from, rounding);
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
    dim3 blocks(from.rows / 8, pieces_of(from.columns, BLOCK));
    launch(gpu, fp8_transpose, blocks, BLOCK, from, to);
}
