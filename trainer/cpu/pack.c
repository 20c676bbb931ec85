/* Weights are packed anew for each product, straight from their mapped file, so this is where they
 * come in from main memory: both loops read long runs, and ask for the next ones early. */
#include "trainer/cpu/pack.h"

enum { LANES = 16, LINE = LINE_BYTES / sizeof(uint16_t), AHEAD = 4096 /* elements */ };

/* Each lane holds a pair of elements. */
typedef uint32_t pairs __attribute__((vector_size(LANES * sizeof(uint32_t))));
typedef uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));

/* GCC has __builtin_shufflevector only from version 12, and clang has nothing else. */
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (pairs){__VA_ARGS__})
#endif

/* For the edges. */
static void pack_slowly(struct operand from, struct operand to, int first_row, int row_start,
                        int column_start, int column_end)
{
    for (int row = row_start; row < from.rows; row += 2) {
        for (int column = column_start; column < column_end; column++) {
            const uint16_t *even = operand_at(from, row, column);
            uint32_t odd = row + 1 < from.rows ? even[from.row_step] : 0;
            *packed_at(to, first_row + row, column) = *even | odd << 16;
        }
    }
}

ELEMENT void interleave(const uint16_t *even, const uint16_t *odd, uint32_t *to, int count)
{
#pragma omp simd
    for (int i = 0; i < count; i++) {
        ((uint16_t *)to)[2 * i] = even[i];
        ((uint16_t *)to)[2 * i + 1] = odd[i];
    }
}

VECTORISED static void pack_by_rows(struct operand from, struct operand to, int first_row)
{
    int rows = from.rows / 2 * 2, lines = from.columns / LINE * LINE;
    size_t step = from.row_step, ahead = step * round_up(AHEAD / from.columns + 1, 2);
    for (int row = 0; row < rows; row += 2) {
        const uint16_t *even = operand_at(from, row, 0), *odd = even + step;
        for (int column = 0; column < lines; column += LINE) {
            __builtin_prefetch(even + ahead + column);
            __builtin_prefetch(odd + ahead + column);
            interleave(even + column, odd + column, packed_at(to, first_row + row, column), LINE);
        }
        /* Rows seldom start on a line, and so reach into one more. */
        __builtin_prefetch(even + ahead + from.columns - 1);
        __builtin_prefetch(odd + ahead + from.columns - 1);
        interleave(even + lines, odd + lines, packed_at(to, first_row + row, lines),
                   from.columns - lines);
    }
    pack_slowly(from, to, first_row, rows, 0, from.columns);
}

/* Four perfect shuffles transpose a square of sixteen. */
ELEMENT void turn_square(pairs square[LANES])
{
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        pairs next[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            pairs a = square[i], b = square[i + LANES / 2];
            next[2 * i] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * i + 1] =
                SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            square[i] = next[i];
    }
}

/* Sixteen columns, each of `count` pairs. */
ELEMENT void pack_square(const uint16_t *from, size_t step, uint32_t *to, int width, int count)
{
    pairs square[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
        square[i] = (pairs){0};
        memcpy(&square[i], from + i * step, count * sizeof *to);
        __builtin_prefetch(from + (i + LANES) * step);
    }
    turn_square(square);
#pragma GCC unroll 16
    for (int i = 0; i < count; i++)
        memcpy(to + i * width, &square[i], sizeof square[i]);
}

VECTORISED static void pack_by_columns(struct operand from, struct operand to, int first_row)
{
    int width = strip_columns(to.columns), columns = from.columns / LANES * LANES;
    int rows = from.rows / LANES * LANES;
    for (int column = 0; column < columns; column += LANES) {
        const uint16_t *source = operand_at(from, 0, column);
        uint32_t *target = packed_at(to, first_row, column);
        int row = 0;
        for (; row + 2 * LANES <= rows; row += 2 * LANES, target += LANES * width)
            pack_square(source + row, from.column_step, target, width, LANES);
        if (row < rows)
            pack_square(source + row, from.column_step, target, width, LANES / 2);
    }
    pack_slowly(from, to, first_row, rows, 0, columns);
    pack_slowly(from, to, first_row, 0, columns, from.columns);
}

void pack(struct operand from, struct operand to, int first_row)
{
    (from.column_step == 1 ? pack_by_rows : pack_by_columns)(from, to, first_row);
}

/* Sixteen columns, of as many rows as make sixteen words. */
ELEMENT void transpose_square(enum element_type type, const char *from, size_t from_step, char *to,
                              size_t to_step)
{
    pairs square[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
        if (type == ELEMENT_F32) {
            memcpy(&square[i], from + i * from_step, sizeof square[i]);
        } else {
            halves even, odd;
            memcpy(&even, from + 2 * i * from_step, sizeof even);
            memcpy(&odd, from + (2 * i + 1) * from_step, sizeof odd);
            square[i] = __builtin_convertvector(even, pairs) | __builtin_convertvector(odd, pairs)
                                                                   << 16;
        }
    }
    turn_square(square);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        memcpy(to + i * to_step, &square[i], sizeof square[i]);
}

ELEMENT void transpose_all(enum element_type type, struct operand from, char *to)
{
    size_t bytes = element_bytes(type), from_step = from.row_step * bytes;
    size_t to_step = from.rows * bytes;
    int unit = (int)(sizeof(pairs) / bytes);
    int rows = from.rows / unit * unit, columns = from.columns / LANES * LANES;
    const char *source = from.data;
    for (int row = 0; row < rows; row += unit)
        for (int column = 0; column < columns; column += LANES)
            transpose_square(type, source + row * from_step + column * bytes, from_step,
                             to + column * to_step + row * bytes, to_step);
    for (int column = 0; column < from.columns; column++)
        for (int row = column < columns ? rows : 0; row < from.rows; row++)
            memcpy(to + column * to_step + row * bytes, source + row * from_step + column * bytes,
                   bytes);
}

VECTORISED static void transpose_any(struct operand from, void *to)
{
    BY_TYPE(transpose_all, from.type, from, to);
}

void transpose(struct operand from, void *to)
{
    transpose_any(from, to);
}
