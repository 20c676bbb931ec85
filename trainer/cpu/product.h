/* The products of whole linears, on all threads. They run on tiles.h or on oneDNN. */
#pragma once

#include "trainer/cpu/cpu.h"
#include "trainer/cpu/term.h"

/* c = the sum of the terms, or c += that. They are LINEAR_MAX_PARTS at most, and the rows of
 * each `a`, `low` and `c` are contiguous. */
void product_sum(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                 enum matmul_mode mode);
/* low = scale a in */
void product_low(struct cpu *cpu, const struct term *term);
/* c = low^T wide, or c += that, in f32. */
void product_over_rows(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                       enum matmul_mode mode);
/* What oneDNN takes for itself, for results of up to this size. */
size_t product_hidden_bytes(const struct cpu *cpu, int rows, int columns);

static inline void product(struct cpu *cpu, struct operand a, struct operand b, struct operand c,
                           enum matmul_mode mode)
{
    product_sum(cpu, &(struct term){.a = a, .b = b}, 1, c, mode);
}
