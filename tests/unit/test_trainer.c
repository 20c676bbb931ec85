#include "tests/unit/scratch.h"

#include "trainer/check/selfcheck.h"
#include "trainer/job/devices.h"
#include "trainer/models/plan.h"
#include "trainer/ops/host_limits.h"
#include "trainer/ops/reference.h"
#include "trainer/run/shares.h"

enum { MAX_TASKS = 64 };

/* Gives each rank's load, having checked that every task went to just one rank. */
static void share_out(const struct shares *shares, uint64_t seed, int count, int64_t *loads)
{
    int takers[MAX_TASKS] = {0};
    for (int rank = 0; rank < shares->ranks; rank++) {
        struct task tasks[MAX_TASKS];
        uint64_t random = seed;
        for (int i = 0; i < count; i++) /* each rank starts from another order */
            tasks[(i + rank) % count] = (struct task){i, 100 + (int64_t)test_random(&random, 200)};
        loads[rank] = 0;
        for (int left = shares_take(shares, rank, tasks, count); left-- > 0;) {
            takers[tasks[left].sample]++;
            loads[rank] += tasks[left].cost;
        }
    }
    for (int i = 0; i < count; i++)
        assert_int_equal(takers[i], 1);
}

TEST(every_sample_goes_to_one_rank_and_equal_ranks_get_equal_work)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct shares shares;
        int64_t loads[9];
        shares_start(&shares, 1 + (int)(seed % 9));
        share_out(&shares, seed, 1 + (int)(seed % MAX_TASKS), loads);
        for (int rank = 1; rank < shares.ranks; rank++)
            assert_true(llabs(loads[rank] - loads[0]) < 300);
        shares_free(&shares);
    }
}

TEST(a_rank_at_half_speed_costs_under_a_twentieth_of_the_summed_speed)
{
    const int64_t speeds[] = {2000, 1000};
    struct shares shares;
    shares_start(&shares, 2);
    shares_learn(&shares, speeds);
    shares_learn(&shares, speeds);
    for (uint64_t seed = 0; seed < 50; seed++) {
        int64_t loads[2];
        share_out(&shares, seed, 32, loads);
        double seconds = fmax((double)loads[0] / 2000, (double)loads[1] / 1000);
        assert_true((double)(loads[0] + loads[1]) / seconds > 0.95 * 3000);
    }
    shares_free(&shares);
}

TEST(only_a_clear_and_lasting_difference_changes_the_shares)
{
    static const struct {
        int64_t speed;
        bool uneven;
    } steps[] = {{85, false}, {85, false}, {50, false}, {99, false}, {0, false}, {0, false},
                 {70, false}, {70, true},  {88, true},  {88, true},  {99, true}, {99, false}};
    struct shares shares;
    shares_start(&shares, 2);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        shares_learn(&shares, (const int64_t[]){100, steps[i].speed});
        assert_int_equal(shares.weights[0] != shares.weights[1], steps[i].uneven);
    }
    shares_free(&shares);
}

TEST(the_meter_skips_the_first_step_and_forgives_an_idle_rank)
{
    struct meter meter = {0};
    meter_add(&meter, 1000, 9);
    meter_add(&meter, 10, 0.01);
    assert_int_equal(meter_speed(&meter), 0);
    meter_add(&meter, 1000, 1);
    assert_in_range(meter_speed(&meter), 999, 1001);
    for (int i = 0; i < 30; i++)
        meter_add(&meter, 0, 0);
    assert_true(meter_speed(&meter) > 2000);
}

enum { LAYERS = 10 };

static size_t toy_bytes(const void *model, const struct plan *plan)
{
    (void)model;
    return ((size_t)plan->rows * (LAYERS - plan->recomputed) + plan->logit_rows) << 20;
}

static int plan_within(size_t mib, int longest, struct plan *plan, struct error *error)
{
    struct device device = {
        .name = "toy", .free_bytes = mib << 20, .best_rows = 4096, .best_logit_rows = 256};
    struct plan_request request = {.longest = longest,
                                   .samples = 100,
                                   .layers = LAYERS,
                                   .fixed_bytes = (size_t)1000 << 20,
                                   .working_bytes = toy_bytes};
    return plan_make(&device, &request, plan, error);
}

TEST(the_plan_gives_up_packing_before_it_recomputes_and_then_refuses)
{
    struct plan plan;
    struct error error;
    assert_int_equal(plan_within(99999, 500, &plan, &error), 0);
    assert_true(plan.rows == 4096 && plan.recomputed == 0);
    assert_int_equal(plan_within(25000, 500, &plan, &error), 0);
    assert_true(plan.rows > 2000 && plan.rows < 2400 && plan.recomputed == 0);
    assert_int_equal(plan_within(25000, 8000, &plan, &error), 0);
    assert_true(plan.rows == 8000 && plan.recomputed == 8);
    assert_int_equal(plan_within(1564, 500, &plan, &error), 0);
    assert_true(plan.rows == 500 && plan.recomputed == LAYERS - 1 && plan.logit_rows == 64);
    assert_int_equal(plan_within(1563, 500, &plan, &error), -1);
    assert_contains(error.text, "need 1000 MiB, and a sample of 500 tokens at least 564 MiB more");
}

TEST(free_memory_is_the_least_of_the_machine_and_its_cgroups)
{
    scratch_write("v2/proc/meminfo", "MemFree: 1 kB\nMemAvailable:    100 kB\n");
    assert_int_equal(host_free_bytes("v2"), 102400);
    scratch_write("v2/proc/self/cgroup", "0::/job/step\n");
    scratch_write("v2/sys/fs/cgroup/job/step/memory.max", "max\n");
    scratch_write("v2/sys/fs/cgroup/job/memory.max", "50000\n");
    scratch_write("v2/sys/fs/cgroup/job/memory.stat", "anon 8000\nfile 40000\n");
    assert_int_equal(host_free_bytes("v2"), 42000);

    scratch_write("v1/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
    scratch_write("v1/sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    scratch_write("v1/sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 2000\n");
    assert_int_equal(host_free_bytes("v1"), 7000);
}

TEST(the_cpu_quota_is_the_least_of_the_cgroups_rounded_up)
{
    scratch_write("quota2/proc/self/cgroup", "0::/job/step\n");
    scratch_write("quota2/sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
    assert_true(host_quota_cores("quota2") == SIZE_MAX);
    scratch_write("quota2/sys/fs/cgroup/job/cpu.max", "125000 50000\n");
    assert_int_equal(host_quota_cores("quota2"), 3);

    scratch_write("quota1/proc/self/cgroup", "6:cpuset:/other\n5:cpu,cpuacct:/docker/abc\n");
    scratch_write("quota1/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    scratch_write("quota1/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_true(host_quota_cores("quota1") == SIZE_MAX);
    scratch_write("quota1/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(host_quota_cores("quota1"), 1);
}

TEST(elements_convert_and_round_as_ieee_says)
{
    assert_int_equal(bf16_from_float(1 + 0x1p-8f), 0x3f80);
    assert_int_equal(bf16_from_float(1 + 0x3p-8f), 0x3f82);
    assert_true(isnan(bf16_to_float(bf16_from_float(float_from_bits(0x7fffffff)))));
    assert_true(f16_to_float(0x0001) == 0x1p-24f && f16_to_float(0xfbff) == -65504);
    assert_true(isinf(f16_to_float(0x7c00)) && isnan(f16_to_float(0x7e00)));
    for (int i = -6400; i <= 6400; i++) {
        float x = (float)i / 100;
        assert_true(fabs(element_exp(x) / exp((double)x) - 1) < 4e-7);
    }
    assert_true(element_exp(-1e30f) < 1e-27f && isnan(element_exp(NAN)));
}

TEST(dropout_keeps_the_mean_and_each_adapter_has_its_own_mask)
{
    enum { DRAWS = 40000 };
    double sum = 0, both = 0;
    for (int i = 0; i < DRAWS; i++) {
        uint64_t row_key = random_at(7, i / 200);
        float first = dropout_factor(row_key, 0, i % 200, 0.25f);
        sum += first;
        both += first == 0 && dropout_factor(row_key, 1, i % 200, 0.25f) == 0;
    }
    assert_true(fabs(sum / DRAWS - 1) < 0.01 && fabs(both / DRAWS - 0.0625) < 0.005);
}

static void rope_one_way(struct device *device, struct matrix heads, int head_size,
                         const int32_t *positions, const float *table, bool inverse)
{
    (void)inverse;
    reference_backend.rope(device, heads, head_size, positions, table, false);
}

static void swiglu_too_far(struct device *device, struct matrix gate_up, struct matrix y)
{
    reference_backend.swiglu_forward(device, gate_up, y);
    ((float *)y.data)[y.stride - 1] = 0;
}

static void swiglu_one_nan(struct device *device, struct matrix gate_up, struct matrix y)
{
    reference_backend.swiglu_forward(device, gate_up, y);
    ((float *)y.data)[3] = NAN;
}

static void attention_unmasked(struct device *device, const struct attention *attention)
{
    struct attention changed = *attention;
    changed.causal = false;
    reference_backend.attention_forward(device, &changed);
}

static void assert_caught(struct backend ops, const char *words)
{
    struct error error;
    struct device *device = ops.open(NULL, &error);
    device->ops = &ops;
    assert_int_equal(selfcheck_briefly(device, PRECISION_F32, &error), words ? -1 : 0);
    if (words)
        assert_contains(error.text, words);
    device_close(device);
}

TEST(selfcheck_names_a_faulty_op)
{
    struct backend ops = reference_backend;
    assert_caught(ops, NULL);
    ops.swiglu_forward = swiglu_too_far;
    assert_caught(ops, "memory after a row was overwritten");
    ops.swiglu_forward = swiglu_one_nan;
    assert_caught(ops, "'swiglu'");
    ops.attention_forward = attention_unmasked;
    assert_caught(ops, "'attention, packed'");
    ops.rope = rope_one_way;
    assert_caught(ops, "turned back is off");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_sample_goes_to_one_rank_and_equal_ranks_get_equal_work),
        cmocka_unit_test(a_rank_at_half_speed_costs_under_a_twentieth_of_the_summed_speed),
        cmocka_unit_test(only_a_clear_and_lasting_difference_changes_the_shares),
        cmocka_unit_test(the_meter_skips_the_first_step_and_forgives_an_idle_rank),
        cmocka_unit_test(the_plan_gives_up_packing_before_it_recomputes_and_then_refuses),
        cmocka_unit_test(free_memory_is_the_least_of_the_machine_and_its_cgroups),
        cmocka_unit_test(the_cpu_quota_is_the_least_of_the_cgroups_rounded_up),
        cmocka_unit_test(elements_convert_and_round_as_ieee_says),
        cmocka_unit_test(dropout_keeps_the_mean_and_each_adapter_has_its_own_mask),
        cmocka_unit_test(selfcheck_names_a_faulty_op),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
