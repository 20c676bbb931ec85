/* Matrix products on oneDNN. Outside a parallel region a product uses all threads; inside one,
 * after omp_set_num_threads(1), each thread may run its own. */
#pragma once

#include "base/error.h"
#include "trainer/ops/element.h"

/* Element (i, j) is at i * row_step + j * column_step. One of the steps is 1. */
struct operand {
    const void *data;
    enum element_type type;
    int rows, columns, row_step, column_step;
};

enum product_mode { PRODUCT_SET, PRODUCT_ADD };

struct products;

/* Whether this processor multiplies bf16 faster than f32. */
bool products_have_bf16(void);
struct products *products_create(int threads, struct error *error);
void products_destroy(struct products *products);

/* c = a b, or c += a b. The first failure sticks, for products_check. */
void product(struct products *products, struct operand a, struct operand b, struct operand c,
             enum product_mode mode);
/* A wide result is made this many columns at a time, since oneDNN may hold them all in f32. */
int products_panel(int threads);
int products_check(const struct products *products, struct error *error);

static inline struct operand dense(const void *data, enum element_type type, int rows, int columns)
{
    return (struct operand){data, type, rows, columns, columns, 1};
}

static inline struct operand transposed(struct operand of)
{
    return (struct operand){of.data, of.type, of.columns, of.rows, of.column_step, of.row_step};
}
