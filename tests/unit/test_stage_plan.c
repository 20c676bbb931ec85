/* How packed segments are laid out for cuDNN, at the sizes of real runs. */
#include <stdlib.h>

#include "tests/unit/unit.h"
#include "trainer/cuda/stage_plan.h"

enum { TRIALS = 600, MAX_SEGMENTS = 4096 };

static uint64_t seed;

/* From 1 to `most`, small numbers as often as large ones. */
static int draw(int most)
{
    return (int)lround(pow(most, (double)test_random(&seed, 1001) / 1000));
}

static struct segments fill(const struct workload *workload, int32_t *starts)
{
    struct segments segments = {.host_starts = starts};
    int longest = test_random(&seed, 2) ? workload->longest : draw(workload->longest);
    for (starts[0] = 0; segments.count < workload->segments; segments.count++) {
        int length = test_random(&seed, 2) ? longest : draw(longest);
        if (starts[segments.count] + length > workload->rows)
            break;
        starts[segments.count + 1] = starts[segments.count] + length;
        segments.longest = length > segments.longest ? length : segments.longest;
    }
    return segments;
}

/* Returns the number of real entries. Each must be a whole segment that no other has been. */
static int check_call(const struct stage_plan *plan, const struct stage_call *call, bool ragged,
                      int *length_at)
{
    const int32_t *picks = (const int32_t *)(plan->table.data + call->picks);
    const int32_t *lengths = (const int32_t *)(plan->table.data + call->lengths);
    const int64_t *offsets = (const int64_t *)(plan->table.data + call->statistics_offsets);
    int real = 0, unclaimed = 0;
    for (int row = 0; row < call->rows; row++)
        unclaimed += picks[row] >= 0;
    for (int entry = 0; entry < call->batch; entry++) {
        int first = ragged ? (int)offsets[entry] : entry * call->length, start = picks[first];
        assert_in_range(lengths[entry], 1, call->length);
        assert_true(first + lengths[entry] <= call->rows);
        if (start < 0)
            continue;
        assert_int_equal(lengths[entry], length_at[start]);
        for (int i = 0; i < lengths[entry]; i++, unclaimed--)
            assert_int_equal(picks[first + i], start + i);
        length_at[start] = 0;
        real++;
    }
    assert_int_equal(unclaimed, 0);
    return real;
}

static void check_plan(const struct workload *workload, const struct segments *segments,
                       bool ragged)
{
    int *length_at = xcalloc(workload->rows, sizeof *length_at), real = 0;
    for (const int32_t *at = segments->host_starts; at < segments->host_starts + segments->count;
         at++)
        length_at[at[0]] = at[1] - at[0];
    struct stage_plan plan = {0};
    struct stage_call largest = stage_largest_call(workload, ragged);
    stage_plan_make(&plan, workload, ragged, segments);
    for (int i = 0; i < plan.call_count; i++) {
        assert_true(plan.calls[i].rows <= largest.rows && plan.calls[i].batch <= largest.batch);
        real += check_call(&plan, &plan.calls[i], ragged, length_at);
    }
    assert_int_equal(real, segments->count);
    assert_true(plan.table.length <= stage_table_bytes(workload));
    stage_plan_free(&plan);
    free(length_at);
}

TEST(every_segment_is_staged_once_and_within_the_bounds)
{
    static int32_t starts[MAX_SEGMENTS + 1];
    for (int trial = 0; trial < TRIALS; trial++) {
        struct workload workload = {.longest = draw(40000), .heads = 1, .kv_heads = 1};
        workload.rows = workload.longest + draw(8192) - 1;
        workload.segments = draw(workload.rows < MAX_SEGMENTS ? workload.rows : MAX_SEGMENTS);
        struct segments segments = fill(&workload, starts);
        check_plan(&workload, &segments, true);
        check_plan(&workload, &segments, false);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_segment_is_staged_once_and_within_the_bounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
