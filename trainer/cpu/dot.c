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

enum { LANES = 16, MAX_VECTORS = STRIP_COLUMNS / LANES, MAX_SUMS = 24 };

/* So much of the left operand stays in the first-level cache while the strips go by. */
enum { GROUP_ELEMENTS = 10 << 10 };
/* A shallower patch is over too soon to fetch its result ahead. */
enum { FETCHING_DEPTH = 256 };

/* `height` and `vectors` are constants wherever one is used. */
struct patch {
    int row, column, height, vectors;
    __mmask16 last_lanes;
};

PATCH __mmask16 lanes_of(struct patch patch, int sum)
{
    return sum % patch.vectors == patch.vectors - 1 ? patch.last_lanes : 0xffff;
}

PATCH size_t offset_of(struct patch patch, struct operand of, int sum)
{
    return (size_t)(patch.row + sum / patch.vectors) * of.row_step + patch.column +
           sum % patch.vectors * LANES;
}

PATCH __m512 load(enum element_type type, struct patch patch, struct operand from, int sum)
{
    size_t at = offset_of(patch, from, sum);
    if (type == ELEMENT_F32)
        return _mm512_maskz_loadu_ps(lanes_of(patch, sum), (const float *)from.data + at);
    __m256i bits = _mm256_maskz_loadu_epi16(lanes_of(patch, sum), (const uint16_t *)from.data + at);
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16);
}

PATCH void store(enum element_type type, struct patch patch, struct operand to, float factor,
                 enum matmul_mode mode, const __m512 *sums)
{
    FOR_UNROLLED (i, patch.height * patch.vectors) {
        __m512 value = sums[i] * factor;
        if (mode == MATMUL_ADD)
            value += load(type, patch, to, i);
        size_t at = offset_of(patch, to, i);
        if (type == ELEMENT_F32)
            _mm512_mask_storeu_ps((float *)to.data + at, lanes_of(patch, i), value);
        else
            _mm256_mask_storeu_epi16((uint16_t *)to.data + at, lanes_of(patch, i),
                                     (__m256i)_mm512_cvtneps_pbh(value));
    }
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
    size_t bytes = element_bytes(of.type);
    for (int row = 0; row < patch.height; row++) {
        const char *start = operand_at(of, patch.row + row, patch.column);
        for (size_t at = 0; at < patch.vectors * LANES * bytes; at += LINE_BYTES)
            __builtin_prefetch(start + at, 1);
    }
}

PATCH void multiply(const struct dot *dot, struct patch patch, int height, int vectors)
{
    patch.height = height;
    patch.vectors = vectors;
    __m512 sums[MAX_SUMS];
    FOR_UNROLLED (i, height * vectors)
        sums[i] = _mm512_setzero_ps();
    if (dot->right.rows > FETCHING_DEPTH) {
        fetch_patch(patch, dot->c);
        if (dot->earlier.data)
            fetch_patch(patch, dot->earlier);
    }
    const uint32_t *right = packed_at(dot->right, 0, patch.column);
    size_t right_step = strip_columns(dot->right.columns);
    for (const struct operand *piece = dot->left; piece < dot->left + dot->pieces; piece++) {
        size_t step = piece->row_step;
        const uint16_t *left = (const uint16_t *)piece->data + patch.row * step;
        const uint16_t *end = left + piece->columns / 2 * 2;
        for (; left < end; left += 2, right += right_step)
            add_pair(patch, left, step, 2 * sizeof *left, right, sums);
        if (piece->columns % 2) {
            add_pair(patch, left, step, sizeof *left, right, sums);
            right += right_step;
        }
    }
    if (dot->earlier.data)
        FOR_UNROLLED (i, height * vectors)
            sums[i] += load(ELEMENT_F32, patch, dot->earlier, i);
    BY_TYPE(store, dot->c.type, patch, dot->c, dot->factor, dot->mode, sums);
}

/* Goes down some rows of a strip in tall patches: a short one waits on its own sums. */
PATCH void multiply_down(const struct dot *dot, struct patch patch, int end, int vectors)
{
    if (vectors <= 2)
        for (; patch.row + 12 <= end; patch.row += 12)
            multiply(dot, patch, 12, vectors);
    for (; patch.row + 6 <= end && patch.row + 8 != end; patch.row += 6)
        multiply(dot, patch, 6, vectors);
    for (; patch.row + 4 <= end; patch.row += 4)
        multiply(dot, patch, 4, vectors);
    for (; patch.row < end; patch.row++)
        multiply(dot, patch, 1, vectors);
}

WITH_BF16 static void multiply_rows(const struct dot *dot, int first, int end)
{
    for (int column = 0; column < dot->c.columns; column += STRIP_COLUMNS) {
        int width = smaller(dot->c.columns - column, STRIP_COLUMNS);
        int vectors = pieces_of(width, LANES);
        struct patch patch = {first, column, .last_lanes = 0xffff >> (vectors * LANES - width)};
        if (vectors == 4)
            multiply_down(dot, patch, end, 4);
        else if (vectors == 3)
            multiply_down(dot, patch, end, 3);
        else if (vectors == 2)
            multiply_down(dot, patch, end, 2);
        else
            multiply_down(dot, patch, end, 1);
    }
}

void dot_run(const struct dot *dot)
{
    int rows = dot->c.rows, group = round_up(pieces_of(GROUP_ELEMENTS, dot->right.rows), 12);
    for (int row = 0, end; row < rows; row = end) {
        end = rows - row < group + DOT_ROW_UNIT ? rows : row + group;
        multiply_rows(dot, row, end);
    }
}
#else
void dot_run(const struct dot *dot)
{
    (void)dot;
    abort(); /* matmul_bf16_support() is BF16_NONE here */
}
#endif
