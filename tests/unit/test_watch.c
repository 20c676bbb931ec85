/* The judgements of hangs, stragglers and GPUs, on scenes that are played with a made-up clock. */
#include <math.h>
#include <stdlib.h>

#include "launcher/core/contexts.h"
#include "launcher/core/gpu_faults.h"
#include "launcher/core/hangs.h"
#include "launcher/core/pulse.h"
#include "launcher/core/stragglers.h"
#include "tests/unit/unit.h"

enum { NODES = 2, SLOTS = 4, RANKS = NODES * SLOTS };

static struct stage {
    struct scene scene;
    struct rank_vitals ranks[RANKS];
    struct gpu_vitals gpus[RANKS];
    struct policy policy;
    struct hangs hangs;
    struct verdict verdict;
    struct stragglers *stragglers;
    struct gpu_faults *faults;
    struct buffer said;
    int64_t now_ms;
    int slots, warnings;
    bool said_model, is_second_silent;
} stage;

static void say_cb(void *context, const struct warning *warning, const char *text)
{
    (void)context;
    stage.warnings += warning && !warning->is_over;
    buffer_printf(&stage.said, "%s\n", text);
}

static int strike(void **state)
{
    (void)state;
    hangs_free(&stage.hangs);
    verdict_clear(&stage.verdict);
    stragglers_destroy(stage.stragglers);
    gpu_faults_destroy(stage.faults);
    scene_free(&stage.scene);
    buffer_free(&stage.said);
    stage = (struct stage){0};
    return 0;
}

static void set_stage(int slots)
{
    strike(NULL);
    stage.slots = slots;
    stage.policy.hang_notice_ms = 30000;
    stage.scene = (struct scene){xcalloc(NODES, sizeof(struct scene_node)), NODES, .say = say_cb};
    for (int i = 0; i < NODES; i++)
        stage.scene.nodes[i] = (struct scene_node){i ? "n2" : "n1", .number = i,
                                                   .first_rank = i * slots, .slots = slots};
    scene_seat_ranks(&stage.scene);
    stage.stragglers = stragglers_create(&stage.scene, &stage.said_model);
    stage.faults = gpu_faults_create(&stage.scene, true);
    for (int i = 0; i < RANKS; i++) {
        stage.ranks[i] = (struct rank_vitals){.gpu = i % slots, .tells_waits = true};
        stage.gpus[i] =
            (struct gpu_vitals){i % slots, "H100", {60, 99, 1900, 0, 0, 1000, false, false}};
    }
}

static void tick(void)
{
    stage.now_ms += VITALS_MS;
    for (int i = 0; i < NODES - stage.is_second_silent; i++)
        scene_take(&stage.scene, stage.now_ms, i,
                   &(struct vitals){stage.ranks + i * stage.slots, stage.slots,
                                    stage.gpus + i * stage.slots, stage.slots,
                                    1 + stage.now_ms / 5000});
    gpu_faults_judge(stage.faults);
    stragglers_judge(stage.stragglers, stage.now_ms);
    if (!verdict_cause(&stage.verdict))
        hangs_judge(&stage.hangs, &stage.scene, &stage.policy, stage.now_ms, &stage.verdict);
}

#define assert_said(part) assert_contains(buffer_text(&stage.said), part)

/* ---- Hangs ---- */

/* Nobody progresses, and all but `culprit` wait. */
static void stall(int culprit, int seconds)
{
    for (int64_t quiet_ms = 0; quiet_ms <= 1000 * seconds; quiet_ms += VITALS_MS) {
        for (int i = 0; i < RANKS; i++) {
            stage.ranks[i].quiet_ms = stage.ranks[i].state_ms = quiet_ms;
            stage.ranks[i].is_waiting = i != culprit;
        }
        tick();
    }
}

static void count_collectives(void)
{
    for (int i = 0; i < RANKS; i++)
        stage.ranks[i].collectives = 9;
}

TEST(the_rank_that_does_not_wait_is_named_once_and_again_only_if_it_gets_worse)
{
    set_stage(SLOTS);
    count_collectives();
    stage.ranks[5].place = "a.py:3 in f";
    stall(5, 29);
    assert_int_equal(stage.warnings, 0);
    stall(5, 100);
    assert_string_equal(stage.said.data,
                        "rank 5 on n2 (GPU 1) has not reached the collective where "
                        "7 others have waited for 30 s; it is at a.py:3 in f\n");
    stall(5, 150);
    assert_int_equal(stage.warnings, 1);
    assert_said("going on again");
    stall(5, 250);
    assert_int_equal(stage.warnings, 2);
    stall(0, 31);
    assert_said("rank 0 on n1");
    assert_null(verdict_cause(&stage.verdict));
}

TEST(when_all_wait_the_one_behind_is_named_or_else_nobody_is_blamed)
{
    set_stage(SLOTS);
    count_collectives();
    stall(-1, 31);
    assert_said(
        "ranks 0-7 on n[1-2] have waited at the collective for 30 s, and no rank is missing");
    stage.ranks[6].collectives--;
    stall(-1, 31);
    assert_said("rank 6 on n2 (GPU 2) has not reached the collective where 7 others");
}

TEST(a_rank_that_exited_is_blamed_only_for_want_of_another)
{
    set_stage(SLOTS);
    stage.ranks[1].state = RANK_EXITED;
    stall(2, 31);
    assert_said("rank 2 on n1 (GPU 2) has not reached the rendezvous");
    stall(-1, 31);
    assert_said("rank 1 on n1 (GPU 1) has exited without reaching");
}

TEST(ranks_that_wait_for_a_busy_group_or_a_silent_host_blame_nobody)
{
    set_stage(SLOTS);
    for (int ticks = 0; ticks < 200; ticks++) {
        for (int i = 0; i < RANKS; i++) {
            stage.ranks[i].is_waiting = i < 2 || ticks % 2;
            stage.ranks[i].quiet_ms += i < 2 ? VITALS_MS : 0;
        }
        tick();
    }
    stall(5, 2);
    stage.is_second_silent = true;
    stage.policy.hang_timeout_ms = 10000;
    stall(5, 60);
    assert_string_equal(buffer_text(&stage.said), "");
}

TEST(the_timeout_makes_the_culprit_the_first_cause)
{
    set_stage(SLOTS);
    stage.policy.hang_timeout_ms = 10000;
    stage.ranks[4].state = RANK_STOPPED;
    stall(-1, 1);
    assert_said("rank 4 on n2 (GPU 0) is stopped");
    stall(-1, 9);
    assert_null(verdict_cause(&stage.verdict));
    stall(-1, 10);
    assert_contains(verdict_cause(&stage.verdict)->headline, "rank 4 on n2 (GPU 0) is stopped");
    assert_int_equal(verdict_cause(&stage.verdict)->node, 1);
    assert_int_equal(verdict_cause(&stage.verdict)->exit_code, EXIT_HUNG);
}

TEST(a_stopped_helper_of_a_rank_that_gets_on_ends_nothing)
{
    set_stage(SLOTS);
    stage.policy.hang_timeout_ms = 10000;
    stage.ranks[4].state = RANK_STOPPED;
    stage.ranks[4].state_ms = 60000;
    tick();
    assert_int_equal(stage.warnings, 1);
    assert_null(verdict_cause(&stage.verdict));
}

/* ---- Stragglers ---- */

struct loop {
    uint64_t seed;
    double step_seconds, scatter;
    double slowness[RANKS]; /* above 1 */
    bool has_heartbeat, shares_by_speed;
};

static double uniform(struct loop *loop)
{
    return (double)test_random(&loop->seed, 1 << 20) / (1 << 20);
}

/* A synchronous job, sampled as the hook does it. Stops at the first thing that is said. */
static void train(struct loop *loop, int seconds)
{
    int ranks = NODES * stage.slots;
    size_t said = stage.said.length;
    double now = (double)stage.now_ms / 1000, end = now + seconds, sample_at = now;
    while (now < end && stage.said.length == said) {
        double busy[RANKS], work[RANKS], step = 0;
        for (int i = 0; i < ranks; i++) {
            work[i] = 1 + loop->scatter * (2 * uniform(loop) - 1);
            work[i] /= loop->shares_by_speed ? 1 + loop->slowness[i] : 1;
            busy[i] = loop->step_seconds * work[i] * (1 + loop->slowness[i]);
            step = fmax(step, 1.02 * busy[i]);
        }
        int64_t done = stage.ranks[0].collectives;
        while (sample_at < now + step) {
            for (int i = 0; i < ranks; i++) {
                stage.ranks[i].samples++;
                stage.ranks[i].collectives = done + (sample_at < now + busy[i] ? 0 : 2);
                stage.ranks[i].busy_samples +=
                    sample_at + 0.05 * uniform(loop) < now + busy[i] ||
                    sample_at + 0.05 * uniform(loop) > now + step + 0.025;
            }
            if (1000 * sample_at >= (double)(stage.now_ms + VITALS_MS)) {
                for (int i = 0; i < ranks; i++)
                    stage.ranks[i].quiet_ms = llround(1000 * fmod(sample_at - now, busy[i]));
                tick();
            }
            sample_at += 0.02 + 0.06 * uniform(loop);
        }
        for (int i = 0; i < ranks; i++) {
            stage.ranks[i].collectives = done + 4;
            stage.ranks[i].beats += loop->has_heartbeat;
            stage.ranks[i].busy_us += loop->has_heartbeat ? llround(1e6 * busy[i]) : 0;
            stage.ranks[i].work += loop->has_heartbeat ? llround(1000 * work[i]) : 0;
        }
        now += step;
    }
}

static int number_after(const char *words)
{
    assert_said(words);
    return (int)strtol(strstr(stage.said.data, words) + strlen(words), NULL, 10);
}

TEST(a_rank_a_fifth_slower_is_named_within_a_minute)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        set_stage(seed % 2 ? SLOTS : 1);
        struct loop loop = {seed, 0.3 + 0.1 * (double)(seed % 9), 0.02,
                            .has_heartbeat = seed % 3 == 0};
        int slow = (int)test_random(&loop.seed, (uint64_t)NODES * stage.slots);
        train(&loop, (int)(seed % 5) * 40);
        loop.slowness[slow] = 0.2;
        train(&loop, 60);
        assert_int_equal(stage.warnings, 1);
        assert_int_equal(number_after("rank "), slow);
        assert_in_range(number_after("runs at "), 78, 89);
    }
}

TEST(long_steps_hide_neither_a_small_lag_nor_a_large_one)
{
    for (uint64_t seed = 0; seed < 60; seed++) {
        set_stage(seed % 2 ? SLOTS : 1);
        struct loop loop = {seed, 2 + (double)(seed % 5), 0.01, .has_heartbeat = seed % 3 == 0};
        loop.slowness[1] = seed < 40 ? 0.2 : 1;
        train(&loop, seed < 40 ? 65 : 180);
        assert_said("rank 1 on ");
    }
}

TEST(uneven_data_is_no_straggler)
{
    for (uint64_t seed = 0; seed < 60; seed++) {
        set_stage(seed % 2 ? SLOTS : 1);
        struct loop loop = {seed, 0.2 * (double)(1 + seed % 7 * (seed % 7)),
                            0.2 * (double)(seed % 5), .has_heartbeat = seed % 3 == 0};
        train(&loop, 1800);
        assert_string_equal(buffer_text(&stage.said), "");
    }
}

TEST(a_slow_rank_with_a_smaller_share_is_named_and_costs_less)
{
    set_stage(SLOTS);
    struct loop loop = {1, 1, 0.02, {[2] = 1}, .has_heartbeat = true, .shares_by_speed = true};
    train(&loop, 60);
    assert_said("rank 2 on n1 (GPU 2) takes 100% longer");
    assert_in_range(number_after("runs at "), 92, 95); /* 7.5 of 8 */
    loop.slowness[2] = 0;
    train(&loop, 90);
    assert_said("rank 2 on n1 (GPU 2): as fast as the others again");
}

TEST(a_slow_node_is_a_fault_but_a_slower_model_is_mentioned_once)
{
    struct loop loop = {1, 1, 0.02, {0, 0, 0, 0, 0.64, 0.64, 0.64, 0.64}, .has_heartbeat = true};
    set_stage(SLOTS);
    train(&loop, 90);
    assert_said("ranks 4-7 on n2 take up to 64% longer");
    assert_in_range(number_after("runs at "), 60, 64);
    set_stage(SLOTS);
    for (int i = SLOTS; i < RANKS; i++)
        stage.gpus[i].model = "A40";
    train(&loop, 90);
    train(&loop, 600);
    assert_string_equal(stage.said.data, "ranks 4-7 on n2: A40 takes 64% longer than the job's "
                                         "fastest model, which is no fault\n");
    assert_int_equal(stage.warnings, 0);
}

/* ---- GPUs ---- */

static void pass(int seconds)
{
    for (int i = 0; i < seconds * 1000 / VITALS_MS; i++)
        tick();
}

TEST(the_hot_gpu_is_named_at_once_among_its_own_model_only)
{
    set_stage(SLOTS);
    stage.gpus[6] = (struct gpu_vitals){2, "A40", {86, 99, 1700, 0, 0, 0, false, false}};
    pass(60);
    assert_int_equal(stage.warnings, 0);
    stage.gpus[6].model = "H100";
    pass(5);
    pass(60);
    assert_string_equal(stage.said.data, "GPU 2 on n2 (H100) is at 86 C while the others of its "
                                         "model are at 60 C; --exclude n2:2 leaves it out\n");
}

TEST(clocks_and_throttling_count_only_when_they_last)
{
    set_stage(SLOTS);
    stage.gpus[0].reading =
        (struct gpu_reading){70, 99, 1200, THROTTLE_POWER_CAP, 0, 0, false, false};
    stage.gpus[1].reading = (struct gpu_reading){35, 0, 345, 1, 0, 0, false, false};
    stage.gpus[2].reading = (struct gpu_reading){-1, -1, -1, -1, -1, -1, false, false};
    stage.gpus[3].reading.throttle = THROTTLE_POWER_BRAKE;
    pass(6);
    stage.gpus[3].reading.throttle = 0;
    pass(60);
    assert_int_equal(stage.warnings, 0);
    stage.gpus[3].reading.throttle = THROTTLE_POWER_BRAKE;
    stage.gpus[4].reading.clock_mhz = 900;
    pass(20);
    assert_said("GPU 3 on n1 (H100) is being slowed down by its power supply");
    assert_said("GPU 0 on n2 (H100) runs at 900 MHz while the others of its model run at 1900");
}

TEST(a_gpu_that_the_job_does_not_use_is_not_its_trouble)
{
    set_stage(SLOTS);
    stage.ranks[3].gpu = 0;
    stage.gpus[3].reading.is_lost = true;
    pass(10);
    assert_int_equal(stage.warnings, 0);
}

TEST(a_rank_on_two_gpus_of_its_own_has_no_stray_context)
{
    struct rank_vitals ranks[2] = {0};
    struct vitals vitals = {ranks, 2, .gpu_count = 4};
    contexts_assign(&vitals, (int64_t[]){900, 800, 0, 0, 0, 0, 900, 800});
    assert_true(ranks[1].gpu == 2 && !ranks[0].stray_mib && !ranks[1].stray_mib);
    contexts_assign(&vitals, (int64_t[]){900, 0, 0, 0, 500, 500, 0, 0});
    assert_true(ranks[1].gpu == 1 && ranks[1].stray_gpu == 0 && ranks[1].stray_mib == 500);
}

/* ---- The heartbeat pipe ---- */

TEST(the_place_is_the_users_innermost_frame_however_the_bytes_arrive)
{
    static const char text[] =
        "step=3 busy_us=10 colour=red work=-1\nstep=5 busy_us=20\n"
        "Stack\n  File \"old.py\", line 1 in f\n"
        "Stack (most recent call first):\n"
        "  File \"/v/lib/python3.11/site-packages/torch/a.py\", line 7 in g\n"
        "  File \"/usr/lib/python3.11/queue.py\", line 8 in get\n"
        "  File \"my step=9/train.py\", line 12 in main\n"
        "  File \"train.py\", line 40 in <module>\n";
    struct pulse pulse = {0};
    for (size_t i = 0; i < strlen(text); i++)
        pulse_feed(&pulse, (int64_t)i, text + i, 1);
    assert_string_equal(pulse.place, "my step=9/train.py:12 in main, inside torch/a.py:7 in g");
    assert_true(pulse.vitals.step == 5 && pulse.vitals.busy_us == 30 && pulse.vitals.work == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rank_that_does_not_wait_is_named_once_and_again_only_if_it_gets_worse),
        cmocka_unit_test(when_all_wait_the_one_behind_is_named_or_else_nobody_is_blamed),
        cmocka_unit_test(a_rank_that_exited_is_blamed_only_for_want_of_another),
        cmocka_unit_test(ranks_that_wait_for_a_busy_group_or_a_silent_host_blame_nobody),
        cmocka_unit_test(the_timeout_makes_the_culprit_the_first_cause),
        cmocka_unit_test(a_stopped_helper_of_a_rank_that_gets_on_ends_nothing),
        cmocka_unit_test(a_rank_a_fifth_slower_is_named_within_a_minute),
        cmocka_unit_test(long_steps_hide_neither_a_small_lag_nor_a_large_one),
        cmocka_unit_test(uneven_data_is_no_straggler),
        cmocka_unit_test(a_slow_rank_with_a_smaller_share_is_named_and_costs_less),
        cmocka_unit_test(a_slow_node_is_a_fault_but_a_slower_model_is_mentioned_once),
        cmocka_unit_test(the_hot_gpu_is_named_at_once_among_its_own_model_only),
        cmocka_unit_test(clocks_and_throttling_count_only_when_they_last),
        cmocka_unit_test(a_gpu_that_the_job_does_not_use_is_not_its_trouble),
        cmocka_unit_test(a_rank_on_two_gpus_of_its_own_has_no_stray_context),
        cmocka_unit_test(the_place_is_the_users_innermost_frame_however_the_bytes_arrive),
    };
    return cmocka_run_group_tests(tests, NULL, strike);
}
