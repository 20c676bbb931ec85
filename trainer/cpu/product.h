/* The products of whole linears, on all threads. */
#pragma once

#include "trainer/cpu/cpu.h"

struct term {
    struct operand a, b;
};

/* c = the sum of each term's a b, or c += that. The rows of c are contiguous. Where a term is added
 * to a result that was rounded already, that is in their order: put the small ones first. */
void product_sum(struct cpu *cpu, const struct term *terms, int count, struct operand c,
                 enum matmul_mode mode);
/* What oneDNN takes for itself, for results of up to this size. */
size_t product_hidden_bytes(const struct cpu *cpu, int rows, int columns);
/* Of `cpu->tiles`. */
size_t product_tile_bytes(const struct cpu *cpu);

static inline void product(struct cpu *cpu, struct operand a, struct operand b, struct operand c,
                           enum matmul_mode mode)
{
    product_sum(cpu, &(struct term){a, b}, 1, c, mode);
}
