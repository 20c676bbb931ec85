/* The layout in which bf16 kernels, oneDNN's and dot.h's, read a right operand: strips of up to 64
 * columns, one after another, each as [row / 2, column, row % 2] with its rows padded to 32. */
#pragma once

#include "trainer/cpu/cpu.h"

enum { STRIP_COLUMNS = 64, STRIP_ROW_UNIT = 32, STRIP_COLUMN_UNIT = 16 };

static inline struct operand packed(const void *data, int rows, int columns)
{
    return (struct operand){data, ELEMENT_BF16, rows, columns, 0, 0};
}

static inline int strip_columns(int columns)
{
    int units = (columns + STRIP_COLUMN_UNIT - 1) / STRIP_COLUMN_UNIT;
    return columns < STRIP_COLUMNS ? units * STRIP_COLUMN_UNIT : STRIP_COLUMNS;
}

/* Where the pair of rows that starts at `row` has its `column`. */
ELEMENT uint32_t *packed_at(struct operand of, int row, int column)
{
    int width = strip_columns(of.columns), within = column % STRIP_COLUMNS;
    size_t strips_before = (size_t)(column - within) * round_up(of.rows, STRIP_ROW_UNIT);
    return (uint32_t *)of.data + (strips_before + (size_t)row * width) / 2 + within;
}

/* Writes `from` into the rows of `to` from `first_row`, which is even. After an odd number of rows
 * comes one of zeros. */
void pack(struct operand from, struct operand to, int first_row);
/* Writes the transpose of a dense matrix, in f32 or bf16. */
void transpose(struct operand from, void *to);
