#include "tests/unit/scratch.h"

#include "launcher/node/oom.h"

TEST(version_2_counts_in_the_nearest_group_with_the_controller)
{
    scratch_write("v2/proc/self/cgroup", "0::/job/step:1/task\n");
    scratch_write("v2/proc/vmstat", "pgfault 1\noom_kill 40\n");
    assert_int_equal(oom_kill_count_under("v2"), 40);
    scratch_write("v2/sys/fs/cgroup/job/memory.events", "oom 9\noom_kill 3\noom_group_kill 7\n");
    assert_int_equal(oom_kill_count_under("v2"), 3);
    scratch_write("v2/sys/fs/cgroup/job/step:1/task/memory.events", "oom 9\noom_kill 0\n");
    assert_int_equal(oom_kill_count_under("v2"), 0);
}

TEST(version_1_counts_in_a_container_and_on_its_host)
{
    scratch_write("v1/proc/self/cgroup", "5:cpu:/memory\n4:memory:/docker/abc\n0::/other\n");
    scratch_write("v1/sys/fs/cgroup/memory/memory.oom_control",
                  "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n");
    assert_int_equal(oom_kill_count_under("v1"), 1);
    scratch_write("v1/sys/fs/cgroup/memory/docker/abc/memory.oom_control", "oom_kill 2\n");
    assert_int_equal(oom_kill_count_under("v1"), 2);
}

TEST(this_machine_has_a_count_and_an_empty_folder_has_none)
{
    assert_true(oom_kill_count() >= 0);
    assert_int_equal(oom_kill_count_under("nothing"), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_2_counts_in_the_nearest_group_with_the_controller),
        cmocka_unit_test(version_1_counts_in_a_container_and_on_its_host),
        cmocka_unit_test(this_machine_has_a_count_and_an_empty_folder_has_none),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
