/* A patch of the result, of up to 6 rows by 64 columns or 12 by 32, stays in 24 registers while the
 * whole depth goes by. Its sums do not depend on its shape, and so not on the number of threads. */
#include "trainer/cpu/dot.h"

#include <stdlib.h>

#include "trainer/cpu/cpu.h"
#include "trainer/cpu/pack.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WITH_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))
#define PATCH WITH_BF16 ELEMENT
/* Over a patch's vectors, so that each has a register. Given a count, clang unrolls too early. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 24")
#endif
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define FOR_UNROLLED(i, count) UNROLLED for (int i = 0; i < (count); i++)

enum { LANES = 16, MAX_VECTORS = STRIP_COLUMNS / LANES, MAX_SUMS = MAX_VECTORS * DOT_ROW_UNIT };
enum { TALL = 2 * DOT_ROW_UNIT, LINE = LINE_BYTES / sizeof(uint16_t), ALL_LANES = 0xffff };

/* So much of the left operand stays in the first-level cache while the strips go by. */
enum { GROUP_ELEMENTS = 10 << 10 };

struct patch {
    int row, column;
    int height, vectors; /* constants wherever one is used */
    __mmask16 last_lanes;
    bool fetches;   /* what will be needed soon; a constant too */
    int rows_ahead; /* how far down it fetches the left operand, or 0 */
};

PATCH __m512 load(enum element_type type, const char *from, int vector, __mmask16 lanes)
{
    from += vector * LANES * element_bytes(type);
    if (type == ELEMENT_F32)
        return _mm512_maskz_loadu_ps(lanes, from);
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from)),
                                     16);
}

PATCH void store(enum element_type type, char *to, int vector, __mmask16 lanes, __m512 value)
{
    to += vector * LANES * element_bytes(type);
    if (type == ELEMENT_F32)
        _mm512_mask_storeu_ps(to, lanes, value);
    else
        _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(value));
}

enum move { ADD_FROM, STORE_TO };

PATCH void move_patch(enum element_type type, struct patch patch, enum move move, struct operand of,
                      __m512 *sums)
{
    of.type = type;
    of.column_step = 1;
    char *row = operand_at(of, patch.row, patch.column);
    FOR_UNROLLED (r, patch.height) {
        FOR_UNROLLED (v, patch.vectors) {
            __mmask16 lanes = v == patch.vectors - 1 ? patch.last_lanes : ALL_LANES;
            if (move == ADD_FROM)
                sums[r * patch.vectors + v] += load(type, row, v, lanes);
            else
                store(type, row, v, lanes, sums[r * patch.vectors + v]);
        }
        row += of.row_step * element_bytes(type);
    }
}

PATCH void finish(enum element_type type, const struct dot *dot, struct patch patch, __m512 *sums)
{
    if (dot->earlier.data)
        move_patch(ELEMENT_F32, patch, ADD_FROM, dot->earlier, sums);
    if (dot->factor != 1)
        FOR_UNROLLED (i, patch.height * patch.vectors)
            sums[i] *= dot->factor;
    if (dot->mode == MATMUL_ADD)
        move_patch(type, patch, ADD_FROM, dot->c, sums);
    move_patch(type, patch, STORE_TO, dot->c, sums);
}

/* Two steps along the depth, or the last one of an odd piece. */
PATCH void add_pair(struct patch patch, const uint16_t *left, size_t left_step, size_t bytes,
                    const uint32_t *right, __m512 *sums)
{
    __m512i columns[MAX_VECTORS];
    FOR_UNROLLED (v, patch.vectors)
        columns[v] = _mm512_loadu_si512(right + v * LANES);
    FOR_UNROLLED (r, patch.height) {
        int32_t pair = 0;
        memcpy(&pair, left + r * left_step, bytes);
        __m512i row = _mm512_set1_epi32(pair);
        FOR_UNROLLED (v, patch.vectors) {
            __m512 *sum = &sums[r * patch.vectors + v];
            *sum = _mm512_dpbf16_ps(*sum, (__m512bh)columns[v], (__m512bh)row);
        }
    }
}

PATCH void fetch_patch(struct patch patch, struct operand of)
{
    for (int row = 0; row < patch.height; row++)
        fetch_bytes(operand_at(of, patch.row + row, patch.column),
                    patch.vectors * LANES * element_bytes(of.type));
}

PATCH void fetch_first(const struct dot *dot, struct patch patch)
{
    fetch_patch(patch, dot->c);
    if (dot->earlier.data)
        fetch_patch(patch, dot->earlier);
    if (dot->fetch)
        fetch_prepare(dot->fetch);
}

/* Once for each line of the left operand. */
PATCH void fetch_lines(const struct dot *dot, struct patch patch, const uint16_t *left, size_t step)
{
    if (dot->fetch)
        fetch_more(dot->fetch);
    if (patch.rows_ahead)
        for (int r = 0; r < patch.height; r++)
            fetch_to_second_cache((uintptr_t)left + (patch.rows_ahead + r) * step * sizeof *left);
}

PATCH int multiply(const struct dot *dot, struct patch patch, int height, int vectors)
{
    patch.height = height;
    patch.vectors = vectors;
    if (patch.fetches)
        fetch_first(dot, patch);
    __m512 sums[MAX_SUMS];
    FOR_UNROLLED (i, height * vectors)
        sums[i] = _mm512_setzero_ps();
    const uint32_t *right = packed_at(dot->right, 0, patch.column);
    size_t right_step = strip_columns(dot->right.columns);
    for (const struct operand *piece = dot->left; piece < dot->left + dot->pieces; piece++) {
        size_t step = piece->row_step;
        const uint16_t *left = (const uint16_t *)piece->data + patch.row * step;
        const uint16_t *end = left + piece->columns / 2 * 2;
        while (patch.fetches && left + LINE <= end) {
            fetch_lines(dot, patch, left, step);
            for (int i = 0; i < LINE / 2; i++, left += 2, right += right_step)
                add_pair(patch, left, step, 2 * sizeof *left, right, sums);
        }
        for (; left < end; left += 2, right += right_step)
            add_pair(patch, left, step, 2 * sizeof *left, right, sums);
        if (piece->columns % 2) {
            add_pair(patch, left, step, sizeof *left, right, sums);
            right += right_step;
        }
    }
    BY_TYPE(finish, dot->c.type, dot, patch, sums);
    return patch.row + height;
}

/* Patches are as tall as can be: a short one waits on its own sums. Returns the row after it. */
PATCH int multiply_from(const struct dot *dot, struct patch patch, int end, int vectors)
{
    int rows = end - patch.row;
    if (vectors * TALL <= MAX_SUMS && rows >= TALL)
        return multiply(dot, patch, TALL, vectors);
    if (rows >= DOT_ROW_UNIT && rows != 4 + 4 && rows != 4 + 3)
        return multiply(dot, patch, DOT_ROW_UNIT, vectors);
    if (rows >= 4)
        return multiply(dot, patch, 4, vectors);
    return rows == 3 ? multiply(dot, patch, 3, vectors) : multiply(dot, patch, 1, vectors);
}

/* Inlined, what the caller's loops share would take registers from the innermost one. */
WITH_BF16 __attribute__((noinline)) static int multiply_patch(const struct dot *dot, int row,
                                                              int column, int end, int rows_ahead)
{
    int width = smaller(dot->c.columns - column, STRIP_COLUMNS), vectors = pieces_of(width, LANES);
    struct patch patch = {row, column, .last_lanes = ALL_LANES >> (vectors * LANES - width),
                          .fetches = true, .rows_ahead = rows_ahead};
    if (vectors == 4)
        return multiply_from(dot, patch, end, 4);
    if (vectors == 3)
        return multiply_from(dot, patch, end, 3);
    return vectors == 2 ? multiply_from(dot, patch, end, 2) : multiply_from(dot, patch, end, 1);
}

static void multiply_rows(const struct dot *dot, int first, int end)
{
    for (int column = 0; column < dot->c.columns; column += STRIP_COLUMNS) {
        int rows_ahead = column + STRIP_COLUMNS >= dot->c.columns ? end - first : 0;
        for (int row = first; row < end;)
            row = multiply_patch(dot, row, column, end, rows_ahead);
    }
}

void dot_run(const struct dot *dot)
{
    int rows = dot->c.rows, group = round_up(pieces_of(GROUP_ELEMENTS, dot->right.rows), TALL);
    for (int row = 0, end; row < rows; row = end) {
        end = rows - row < group + DOT_ROW_UNIT ? rows : row + group;
        multiply_rows(dot, row, end);
    }
}

/* Shallow patches are soon over, so it pays to show the compiler what dot_plain() has checked. */
WITH_BF16 static void multiply_strips(struct operand left, struct operand right, struct operand c,
                                      enum matmul_mode mode)
{
    c.type = ELEMENT_F32;
    left.columns = left.columns / 2 * 2;
    const struct dot dot = {
        .left = &left, .pieces = 1, .right = right, .factor = 1, .c = c, .mode = mode};
    for (int column = 0; column < c.columns; column += STRIP_COLUMNS)
        for (struct patch patch = {0, column, .last_lanes = ALL_LANES}; patch.row < c.rows;)
            patch.row = multiply_from(&dot, patch, c.rows, MAX_VECTORS);
}

#else
/* matmul_bf16_support() is BF16_NONE here. */
void dot_run(const struct dot *dot)
{
    (void)dot;
    abort();
}

static void multiply_strips(struct operand left, struct operand right, struct operand c,
                            enum matmul_mode mode)
{
    (void)left, (void)right, (void)c, (void)mode;
    abort();
}
#endif

void dot_plain(struct operand left, struct operand right, struct operand c, enum matmul_mode mode)
{
    if (c.type == ELEMENT_F32 && c.columns % STRIP_COLUMNS == 0 && left.columns % 2 == 0)
        multiply_strips(left, right, c, mode);
    else
        dot_run(&(struct dot){
            .left = &left, .pieces = 1, .right = right, .factor = 1, .c = c, .mode = mode});
}
