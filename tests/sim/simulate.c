/* Seeded runs of a whole job under faults. `simulate RUNS` makes more than the usual few thousand,
 * and `simulate scale` shows the cost of a job of up to 10,000 nodes. */
#include "tests/unit/unit.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tests/sim/world.h"

enum { NODE_TIMEOUT_MS = 4000, FAULTS_END_MS = 25000, END_DEADLINE_MS = 200000 };

static uint64_t run_count = 1000;

static int pick(struct world *world, int bound)
{
    return (int)test_random(&world->seed, (uint64_t)bound);
}

static struct policy plain_policy(int count)
{
    return (struct policy){.min_nodes = count,
                           .max_nodes = count,
                           .roster = count,
                           .node_timeout_ms = NODE_TIMEOUT_MS,
                           .join_timeout_ms = 30000,
                           .last_call_ms = 2000,
                           .has_one_launcher = true};
}

/* From 2 to 16 nodes, with spares, a range of sizes, both or neither. */
static void make_world(struct world *world, uint64_t run, int max_restarts)
{
    uint64_t seed = run;
    struct policy policy = plain_policy(2 + (int)test_random(&seed, 15));
    if (test_random(&seed, 3) == 0)
        policy.max_nodes -= (int)test_random(&seed, (uint64_t)policy.roster / 2 + 1);
    policy.min_nodes = policy.max_nodes;
    if (test_random(&seed, 3) == 0)
        policy.min_nodes = 1 + (int)test_random(&seed, (uint64_t)policy.max_nodes);
    policy.max_restarts = max_restarts;
    world_init(world, seed, policy);
    world->longest_delay_ms = pick(world, 300);
    world->work_ms = 6000;
}

static void split(struct world *world)
{
    int odds = 2 + pick(world, 4);
    for (int i = 0; i < world->count; i++)
        world->nodes[i].side = pick(world, odds) == 0;
    world->keeper_side = pick(world, 4) - 1; /* both sides, either, or asleep */
}

static void heal(struct world *world)
{
    for (int i = 0; i < world->count; i++)
        world->nodes[i].side = 0;
    world->keeper_side = -1;
}

static void step_until_running(struct world *world)
{
    while (world->live_ranks < world->policy.max_nodes && world->now_ms < END_DEADLINE_MS)
        world_step(world);
}

static void step_to_the_end(struct world *world, uint64_t run)
{
    while (!world->has_ended && !world->violation && world->now_ms < END_DEADLINE_MS)
        world_step(world);
    if (world->violation || !world->has_ended)
        fail_msg("run %" PRIu64 ", at %" PRId64 " ms: %s", run, world->now_ms,
                 world->violation ? world->violation : "the job never ended");
}

static void inject_any_fault(struct world *world)
{
    int node = pick(world, 3) ? pick(world, world->count) : world->election.coordinator;
    switch (pick(world, 120)) {
    case 0:
    case 1:
        world_crash_rank(world, node);
        break;
    case 2:
        world_kill_agent(world, node);
        break;
    case 3:
    case 4:
        split(world);
        break;
    case 5:
        heal(world);
        break;
    case 6:
        if (!world->nodes[node].coordinator)
            world->nodes[node].stalled_till_ms = world->now_ms + pick(world, 10000);
        break;
    default:
        break;
    }
}

static void run_through_faults(struct world *world, uint64_t run)
{
    while (world->now_ms < FAULTS_END_MS && !world->has_ended && !world->violation) {
        inject_any_fault(world);
        world_step(world);
    }
    heal(world);
    step_to_the_end(world, run);
}

TEST(whatever_happens_there_is_one_attempt_at_a_time_and_an_end)
{
    for (uint64_t run = 0; run < run_count; run++) {
        struct world world;
        make_world(&world, run, (int)(run % 4));
        run_through_faults(&world, run);
        world_free(&world);
    }
}

TEST(with_restarts_enough_the_job_finishes_once_the_faults_stop)
{
    for (uint64_t run = 0; run < run_count; run++) {
        struct world world;
        make_world(&world, run, 1000);
        world.policy.join_timeout_ms = END_DEADLINE_MS;
        run_through_faults(&world, run);
        if (world.exit_code)
            fail_msg("run %" PRIu64 " ended with %d", run, world.exit_code);
        world_free(&world);
    }
}

TEST(the_first_cause_is_the_node_that_failed_first)
{
    for (uint64_t run = 0; run < run_count; run++) {
        struct world world;
        make_world(&world, run, 0);
        step_until_running(&world);
        int kind = pick(&world, 3), culprit = pick(&world, world.policy.max_nodes);
        if (kind == 0 || culprit == 0)
            world_crash_rank(&world, culprit);
        else if (kind == 1)
            world_kill_agent(&world, culprit);
        else
            world.nodes[culprit].side = 1;
        while (!*world.first_cause && world.now_ms < END_DEADLINE_MS)
            world_step(&world);
        if (!strstr(world.first_cause, world.nodes[culprit].name))
            fail_msg("run %" PRIu64 ": node %d failed, but: %s", run, culprit, world.first_cause);
        world_free(&world);
    }
}

TEST(a_blip_shorter_than_the_node_timeout_ends_nothing)
{
    for (uint64_t run = 0; run < run_count; run++) {
        struct world world;
        make_world(&world, run, 1);
        world.longest_delay_ms = pick(&world, 100);
        step_until_running(&world);
        for (int steps = pick(&world, 20); steps > 0; steps--)
            world_step(&world);
        split(&world);
        for (int elapsed_ms = STEP_MS; elapsed_ms < NODE_TIMEOUT_MS; elapsed_ms += STEP_MS)
            world_step(&world);
        heal(&world);
        step_to_the_end(&world, run);
        if (world.exit_code || world.starts != 1)
            fail_msg("run %" PRIu64 ": status %d, %d attempts", run, world.exit_code, world.starts);
        world_free(&world);
    }
}

TEST(a_majority_with_enough_nodes_goes_on_without_restarts)
{
    for (uint64_t run = 0; run < run_count; run++) {
        struct world world;
        make_world(&world, run, 0);
        step_until_running(&world);
        int majority = 0;
        for (int i = 0; i < world.count; i++)
            majority += world.nodes[i].side = pick(&world, 4) > 0;
        if (2 * majority > world.count && majority >= world.policy.min_nodes) {
            step_to_the_end(&world, run);
            if (world.exit_code)
                fail_msg("run %" PRIu64 " ended with %d", run, world.exit_code);
        }
        world_free(&world);
    }
}

/* A start, a crash, a restart and an end. */
static int show_scale(void)
{
    puts(" nodes  messages  CPU ms  us a node");
    for (int count = 1250; count <= 10000; count *= 2) {
        struct policy policy = plain_policy(count);
        policy.max_restarts = 1;
        struct world world;
        clock_t start = clock();
        world_init(&world, 1, policy);
        world.work_ms = 5000;
        step_until_running(&world);
        world_crash_rank(&world, count / 2);
        while (!world.has_ended)
            world_step(&world);
        double cpu_ms = (double)(clock() - start) * 1000 / CLOCKS_PER_SEC;
        printf("%6d %9ld %7.0f %10.1f\n", count, world.messages, cpu_ms, cpu_ms * 1000 / count);
        bool has_failed = world.violation || world.exit_code || world.starts != 2;
        world_free(&world);
        if (has_failed)
            return 1;
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "scale") == 0)
        return show_scale();
    if (argc > 1)
        run_count = strtoull(argv[1], NULL, 10);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whatever_happens_there_is_one_attempt_at_a_time_and_an_end),
        cmocka_unit_test(with_restarts_enough_the_job_finishes_once_the_faults_stop),
        cmocka_unit_test(the_first_cause_is_the_node_that_failed_first),
        cmocka_unit_test(a_majority_with_enough_nodes_goes_on_without_restarts),
        cmocka_unit_test(a_blip_shorter_than_the_node_timeout_ends_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
