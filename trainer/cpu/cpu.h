/* What the files of the CPU backend share. Ops run at once, on OpenMP's threads. */
#pragma once

#include "trainer/cpu/matmul.h"
#include "trainer/ops/backend.h"
#include "trainer/ops/counts.h"

/* One binary serves every x86-64: the loader picks the version for this processor. Only GCC 12 and
 * later can pick by whole levels of the architecture. It is for static functions: clang cannot call
 * such a one from another file. */
#if defined(__x86_64__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* Calls an ELEMENT function with a constant type, so that each type gets a loop of its own. */
#define BY_TYPE(function, type, ...)                                                               \
    ((type) == ELEMENT_BF16 ? function(ELEMENT_BF16, __VA_ARGS__)                                  \
                            : function(ELEMENT_F32, __VA_ARGS__))

enum { LINE_BYTES = 64 }; /* of the caches */

/* The scratch of tiles.c. */
struct tiles {
    void *own; /* each thread's */
    float *waiting;
    int rows; /* of `waiting` */
};

struct cpu {
    struct device device;
    int threads, local_ranks;
    bool uses_dot; /* whether products run on dot.h's kernels, and not on oneDNN's */
    struct matmuls *matmuls;
    char *workspace;   /* an op may use its start, and the next two lie further on */
    uint16_t *adapter; /* room for one linear's */
    struct tiles tiles;
    int longest; /* of the workload that it was reserved for */
};

static inline struct cpu *cpu_of(struct device *device)
{
    return (struct cpu *)device;
}

static inline void *row_at(const struct device *device, struct matrix matrix, int row)
{
    return matrix_rows(device, matrix, row, 1).data;
}

static inline struct operand operand_of(const struct device *device, struct matrix matrix)
{
    return (struct operand){matrix.data,    device->type,  matrix.rows,
                            matrix.columns, matrix.stride, 1};
}

/* Waking the other threads costs more than a small loop. */
static inline bool worth_threads(struct matrix matrix)
{
    return (size_t)matrix.rows * matrix.columns >= 1 << 15;
}
