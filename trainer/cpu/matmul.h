/* oneDNN's matrix product, with its compiled kernels cached. Outside a parallel region it uses all
 * threads; inside one, after omp_set_num_threads(1), each thread may run its own. */
#pragma once

#include "base/error.h"
#include "trainer/cpu/operand.h"

enum matmul_mode { MATMUL_SET, MATMUL_ADD };

struct matmuls;

enum bf16_support { BF16_NONE, BF16_VECTORS, BF16_AMX };

enum bf16_support matmul_bf16_support(void);
struct matmuls *matmuls_create(int threads, struct error *error);
void matmuls_destroy(struct matmuls *matmuls);

/* c = a b, or c += a b. The first failure sticks, for matmuls_check. With a packed `b`, the others
 * must have no gaps between their rows, or oneDNN falls back to its slow reference code. */
void matmul(struct matmuls *matmuls, struct operand a, struct operand b, struct operand c,
            enum matmul_mode mode);
int matmuls_check(const struct matmuls *matmuls, struct error *error);
