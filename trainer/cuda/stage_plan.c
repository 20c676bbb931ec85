#include "trainer/cuda/stage_plan.h"

#include <stdlib.h>

#include "trainer/cuda/gpu.h"

/* cuDNN works in tiles of up to TILE rows, and this many rows fill a GPU. */
enum { TILE = 128, CALL_ROWS = 2048, LEAST_RAGGED_BATCH = 8, ALIGNMENT_BYTES = 16 };

static int doubled_to(int least, int count)
{
    while (least < count)
        least *= 2;
    return least;
}

static int length_of(const struct segments *segments, int segment)
{
    return segments->host_starts[segment + 1] - segments->host_starts[segment];
}

static int class_of(const struct workload *workload, int length)
{
    return smaller(doubled_to(TILE, length), round_up(workload->longest, TILE));
}

/* A tile of padding at the end keeps what cuDNN may read past the last row finite. */
static struct stage_call ragged_call(int count, int length, int rows)
{
    int batch = doubled_to(LEAST_RAGGED_BATCH, count);
    return (struct stage_call){
        .batch = batch, .length = length, .rows = round_up(rows + batch, TILE) + TILE};
}

static struct stage_call padded_call(const struct workload *workload, int length)
{
    int batch = length < CALL_ROWS ? smaller(CALL_ROWS / length, workload->segments) : 1;
    return (struct stage_call){.batch = batch, .length = length, .rows = batch * length};
}

static size_t add_array(struct stage_plan *plan, size_t count, size_t size, int fill)
{
    size_t at = plan->table.length;
    size_t bytes = (count * size + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
    memset(buffer_reserve(&plan->table, bytes), fill, bytes);
    buffer_grew(&plan->table, bytes);
    return at;
}

static int32_t *numbers_at(const struct stage_plan *plan, size_t at)
{
    return (int32_t *)(plan->table.data + at);
}

/* With nothing but padding in it. */
static struct stage_call *add_call(struct stage_plan *plan, struct stage_call call)
{
    call.picks = add_array(plan, call.rows, sizeof(int32_t), -1);
    call.lengths = add_array(plan, call.batch, sizeof(int32_t), 0);
    for (int entry = 0; entry < call.batch; entry++)
        numbers_at(plan, call.lengths)[entry] = 1;
    plan->calls = xreallocarray(plan->calls, plan->call_count + 1, sizeof call);
    plan->calls[plan->call_count] = call;
    return &plan->calls[plan->call_count++];
}

static void place(struct stage_plan *plan, const struct stage_call *call, int entry, int first_row,
                  const struct segments *segments, int segment)
{
    numbers_at(plan, call->lengths)[entry] = length_of(segments, segment);
    for (int i = 0; i < length_of(segments, segment); i++)
        numbers_at(plan, call->picks)[first_row + i] = segments->host_starts[segment] + i;
}

static size_t add_offsets(struct stage_plan *plan, const struct stage_call *call, int64_t width)
{
    size_t at = add_array(plan, call->batch + 1, sizeof(int64_t), 0);
    int64_t *offsets = (int64_t *)(plan->table.data + at);
    for (int entry = 0; entry < call->batch; entry++)
        offsets[entry + 1] = offsets[entry] + width * numbers_at(plan, call->lengths)[entry];
    return at;
}

static void plan_ragged(struct stage_plan *plan, const struct workload *workload,
                        const struct segments *segments)
{
    const int32_t *starts = segments->host_starts;
    int length = class_of(workload, segments->longest);
    struct stage_call *call =
        add_call(plan, ragged_call(segments->count, length, starts[segments->count]));
    for (int segment = 0; segment < segments->count; segment++)
        place(plan, call, segment, starts[segment], segments, segment);
    call->q_offsets = add_offsets(plan, call, (int64_t)workload->heads * workload->head_size);
    call->kv_offsets = add_offsets(plan, call, (int64_t)workload->kv_heads * workload->head_size);
    call->statistics_offsets = add_offsets(plan, call, workload->heads);
}

static void plan_class(struct stage_plan *plan, const struct workload *workload,
                       const struct segments *segments, int length)
{
    const struct stage_call *call = NULL;
    for (int segment = 0, entry = 0; segment < segments->count; segment++) {
        if (class_of(workload, length_of(segments, segment)) != length)
            continue;
        if (entry == 0)
            call = add_call(plan, padded_call(workload, length));
        place(plan, call, entry, entry * length, segments, segment);
        entry = (entry + 1) % call->batch;
    }
}

void stage_plan_make(struct stage_plan *plan, const struct workload *workload, bool ragged,
                     const struct segments *segments)
{
    stage_plan_free(plan);
    if (ragged)
        plan_ragged(plan, workload, segments);
    for (int length = 0; !ragged && length < workload->longest;) {
        length = class_of(workload, length + 1);
        plan_class(plan, workload, segments, length);
    }
}

void stage_plan_free(struct stage_plan *plan)
{
    free(plan->calls);
    buffer_free(&plan->table);
    *plan = (struct stage_plan){0};
}

/* Padded, a call of many short entries stands for all that have more than one. */
struct stage_call stage_largest_call(const struct workload *workload, bool ragged)
{
    int longest = round_up(workload->longest, TILE);
    if (ragged)
        return ragged_call(workload->segments, longest, workload->rows);
    int batch = smaller(CALL_ROWS / TILE, workload->segments);
    int rows = longest < CALL_ROWS ? smaller(CALL_ROWS, batch * longest) : longest;
    int length = pieces_of(rows, batch);
    return (struct stage_call){.batch = batch, .length = length, .rows = batch * length};
}

size_t stage_table_bytes(const struct workload *workload)
{
    /* A segment is padded to less than twice its length or a tile, and each class's last call may
     * be nearly empty. The lengths and offsets take less than a second tile for each segment. */
    enum { CLASSES_THAT_SHARE_A_CALL = 5 };
    size_t rows = 2 * ((size_t)workload->rows + (size_t)workload->segments * TILE);
    return (rows + (CLASSES_THAT_SHARE_A_CALL + 1) * CALL_ROWS) * sizeof(int32_t);
}
