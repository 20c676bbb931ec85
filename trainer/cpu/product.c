#include "trainer/cpu/product.h"

#include <omp.h>

#include "trainer/cpu/pack.h"
#include "trainer/cpu/rows.h"
#include "trainer/cpu/tiles.h"

enum { PANEL_COLUMNS = 2048 };

static void add_columns(struct cpu *cpu, struct operand a, struct operand b, struct operand c,
                        int first, enum matmul_mode *mode)
{
    matmul(cpu->matmuls, a, operand_columns(b, first, c.columns), c, *mode);
    *mode = MATMUL_ADD;
}

/* The frozen products come last: added to a result that has been rounded to bf16 already, a young
 * adapter's small part would be rounded away. */
static void sum_columns(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                        int first, int width, enum matmul_mode mode)
{
    c = operand_columns(c, first, smaller(width, c.columns - first));
    if (terms->bias.data) {
        for (int row = 0; row < c.rows; row++)
            memcpy(operand_at(c, row, 0), operand_at(terms->bias, 0, first),
                   c.columns * element_bytes(c.type));
        mode = MATMUL_ADD;
    }
    for (int t = 0; t < count; t++)
        if (terms[t].low.data)
            add_columns(cpu, terms[t].low, terms[t].out, c, first, &mode);
    for (int t = 0; t < count; t++)
        add_columns(cpu, terms[t].a, terms[t].b, c, first, &mode);
}

/* A wide result is made a panel at a time, since oneDNN may hold all of it in f32. */
static void sum_by_panels(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                          enum matmul_mode mode)
{
    int width = PANEL_COLUMNS * cpu->threads;
    for (int first = 0; first < c.columns; first += width)
        sum_columns(cpu, terms, count, c, first, width, mode);
}

/* As fast as the weights can be read, which oneDNN does with one thread alone. */
static void sum_one_row(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                        enum matmul_mode mode)
{
    int width = round_up((c.columns + cpu->threads - 1) / cpu->threads, STRIP_COLUMN_UNIT);
#pragma omp parallel for if (c.columns > STRIP_COLUMNS)
    for (int first = 0; first < c.columns; first += width) {
        omp_set_num_threads(1);
        sum_columns(cpu, terms, count, c, first, width, mode);
    }
}

static void sum_by_tiles(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                         enum matmul_mode mode)
{
    static const uint16_t one = 0x3f80;
    struct factors products[MAX_PRODUCTS], *next = products;
    for (const struct term *term = terms; term < terms + count; term++) {
        *next++ = (struct factors){term->a, term->b};
        if (term->low.data)
            *next++ = (struct factors){term->low, term->out};
        if (term->bias.data)
            *next++ = (struct factors){{&one, ELEMENT_BF16, c.rows, 1, 0, 1}, term->bias};
    }
    tiles_sum(cpu, products, (int)(next - products), 1, c, mode);
}

static bool by_tiles(const struct cpu *cpu, struct operand c)
{
    return cpu->uses_dot && c.rows > 1;
}

void product_low(struct cpu *cpu, const struct term *term)
{
    if (by_tiles(cpu, term->low)) {
        tiles_sum(cpu, &(struct factors){term->a, term->in}, 1, term->scale, term->low, MATMUL_SET);
        return;
    }
    product(cpu, term->a, term->in, term->low, MATMUL_SET);
    cpu_scale(term->low, term->scale);
}

void product_sum(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                 enum matmul_mode mode)
{
    for (int t = 0; t < count; t++)
        if (terms[t].in.data)
            product_low(cpu, &terms[t]);
    if (by_tiles(cpu, c))
        sum_by_tiles(cpu, terms, count, c, mode);
    else
        (c.rows > 1 ? sum_by_panels : sum_one_row)(cpu, terms, count, c, mode);
}

void product_over_rows(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                       enum matmul_mode mode)
{
    if (cpu->uses_dot)
        tiles_over_rows(cpu, low, wide, c, mode);
    else
        product(cpu, transposed(low), wide, c, mode);
}

size_t product_hidden_bytes(const struct cpu *cpu, int rows, int columns)
{
    size_t panel = (size_t)rows * smaller(columns, PANEL_COLUMNS * cpu->threads) * sizeof(float);
    /* It keeps code and packed operands for each thread; little, where it gets only single rows. */
    return cpu->uses_dot ? (size_t)cpu->threads << 20 : panel + ((size_t)cpu->threads << 23);
}
