/* Cutting buffers out of one block of device memory. The same code runs twice: from
 * address 0 to learn the size for the plan, and then over the real block. */
#pragma once

#include "trainer/ops/backend.h"
#include "trainer/ops/counts.h"

struct block {
    const struct device *device;
    uintptr_t next;
};

static inline void *block_array(struct block *block, size_t count, size_t size)
{
    uintptr_t start = block->next;
    block->next += (count * size + 255) / 256 * 256;
    return (void *)start;
}

/* One of no columns is left out. */
static inline struct matrix block_matrix(struct block *block, int rows, int columns, int spare)
{
    int stride = (columns + spare + 7) / 8 * 8;
    void *data = block_array(block, (size_t)rows * stride, element_bytes(block->device->type));
    return (struct matrix){columns ? data : NULL, rows, columns, stride};
}

static inline void workload_cover(struct workload *workload, const struct linear_spec *spec)
{
    workload->widest = larger(workload->widest, larger(spec->inputs, linear_outputs(spec)));
    workload->widest_parts = larger(workload->widest_parts,
                                    larger(spec->part_count * spec->inputs, linear_outputs(spec)));
    workload->low_rank = larger(workload->low_rank, linear_low_columns(spec));
}
