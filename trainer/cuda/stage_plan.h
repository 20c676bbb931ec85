/* How packed causal segments are shared out among cuDNN calls. cuDNN compiles a kernel for each
 * shape, which takes about a second, so the shapes are few and segments are padded to fit them.
 *
 * Ragged, one call takes all segments end to end. Otherwise they are sorted into classes of
 * length, and a call takes some of one class, each padded to that length. A call's unused entries
 * are one row of padding each, since cuDNN before 9.25 does not promise to take empty ones. */
#pragma once

#include "base/buffer.h"
#include "trainer/ops/backend.h"

struct stage_call {
    int batch, length; /* the shape that cuDNN is given */
    int rows;          /* on the stage */
    /* Places in the table, in bytes. */
    size_t picks;                                     /* int32 [rows], as in stage_copy */
    size_t lengths;                                   /* int32 [batch] */
    size_t q_offsets, kv_offsets, statistics_offsets; /* if ragged: int64 [batch + 1] */
};

/* A zeroed one is empty. */
struct stage_plan {
    struct stage_call *calls;
    int call_count;
    struct buffer table; /* for the device */
};

void stage_plan_make(struct stage_plan *plan, const struct workload *workload, bool ragged,
                     const struct segments *segments);
void stage_plan_free(struct stage_plan *plan);

/* Bounds for any segments of the workload. */
struct stage_call stage_largest_call(const struct workload *workload, bool ragged);
size_t stage_table_bytes(const struct workload *workload);
