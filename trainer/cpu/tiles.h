/* Products of whole linears on dot.h's kernels, cut into tiles for the threads and their caches. */
#pragma once

#include "trainer/cpu/cpu.h"
#include "trainer/ops/block.h"

/* The rows of `a` are contiguous. */
struct factors {
    struct operand a, b;
};

/* Each part of a linear with its adapter, and a bias. */
enum { MAX_PRODUCTS = 2 * LINEAR_MAX_PARTS + 1 };

void tiles_lay_out(struct tiles *tiles, struct block *block, int threads,
                   const struct workload *workload);
/* c = scale times the sum of the products, or c += that. */
void tiles_sum(struct cpu *cpu, const struct factors *products, int count, float scale,
               struct operand c, enum matmul_mode mode);
/* c = low^T wide, or c += that, in f32. */
void tiles_over_rows(struct cpu *cpu, struct operand low, struct operand wide, struct operand c,
                     enum matmul_mode mode);
