/* Views of the matrices in a product. */
#pragma once

#include "trainer/ops/element.h"

/* Element (i, j) is at i * row_step + j * column_step. One of the steps is 1, except in a packed
 * operand (see pack.h), where both are 0. */
struct operand {
    const void *data;
    enum element_type type;
    int rows, columns, row_step, column_step;
};

static inline struct operand dense(const void *data, enum element_type type, int rows, int columns)
{
    return (struct operand){data, type, rows, columns, columns, 1};
}

static inline struct operand transposed(struct operand of)
{
    return (struct operand){of.data, of.type, of.columns, of.rows, of.column_step, of.row_step};
}

static inline void *operand_at(struct operand of, int row, int column)
{
    size_t at = (size_t)row * of.row_step + (size_t)column * of.column_step;
    return (char *)of.data + at * element_bytes(of.type);
}

static inline struct operand operand_rows(struct operand of, int first, int count)
{
    of.data = operand_at(of, first, 0);
    of.rows = count;
    return of;
}

static inline struct operand operand_columns(struct operand of, int first, int count)
{
    return transposed(operand_rows(transposed(of), first, count));
}
