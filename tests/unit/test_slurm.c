#include "hostfiles/slurm.h"
#include "tests/unit/unit.h"

#include <stdlib.h>

static struct slurm_job parse(const char *state, int restarts, const char *more)
{
    struct slurm_job job;
    struct error error;
    char *text = xasprintf("JobId=7 JobName=a JobState=CANCELLED\n"
                           "   JobState=%s Dependency=(null)\n"
                           "   Requeue=1 Restarts=%d BatchFlag=1 Reboot=0 ExitCode=0:0\n"
                           "   RunTime=00:00:01 TimeLimit=00:05:00 TimeMin=N/A\n"
                           "   StartTime=1000 EndTime=1300 Deadline=N/A\n%s",
                           state, restarts, more);
    assert_int_equal(slurm_job_parse(text, &job, &error), 0);
    free(text);
    return job;
}

TEST(gpus_are_counted_for_each_node_in_every_notation)
{
    static const int expected[] = {4, 4, 3, 2, 0, 0, 2, 1};
    struct slurm_job job =
        parse("RUNNING", 0,
              "   NumNodes=6 NumCPUs=6\n"
              "     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3)\n"
              "     Nodes=b CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3)\n"
              "     Nodes=c CPU_IDs=0 Mem=0 GRES=gpu(IDX:0-1)\n"
              "     Nodes=d CPU_IDs=0 Mem=0 GRES=shard:2(0/8,2/8),gpumem:10(CNT:10)\n"
              "     Nodes=e CPU_IDs=0 Mem=0 GRES=\n"
              "     Nodes=f CPU_IDs=0 Mem=0 GRES=gpu:a100(CNT:2)\n"
              "   Command=(null)\n"
              "   SubmitLine=sbatch --wrap=\nStartTime=$(date)\n   Nodes=2\nJobId=$1\n"
              "   StdOut=/my logs/out\n"
              "JobId=8 HetJobId=7 HetJobOffset=1\n"
              "   StartTime=1 EndTime=2\n"
              "     Nodes=other CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:5)\n");
    assert_int_equal(job.nodes.count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(job.nodes.items[i].allocated_gpus, expected[i]);
    assert_true(job.has_gpu_share);
    assert_true(job.nodes.items[6].slurm_part == 0 && job.nodes.items[7].slurm_part == 1);
    assert_string_equal(job.logs.items[0], "/my logs/out");
    assert_true(job.has_time_limit && job.end_s == 1300 && slurm_job_is_live(&job));
    slurm_job_free(&job);
}

TEST(steps_ask_for_a_total_of_gpus_only_where_slurm_needs_that)
{
    struct slurm_job old = parse("RUNNING", 0, "   Command=x\n   TresPerJob=gres:gpu:7\n");
    struct slurm_job recent = parse("RUNNING", 0, "   Command=x\n   TresPerJob=gres/gpu:7\n");
    assert_true(old.needs_gpu_total[0] && !recent.needs_gpu_total[0]);
    slurm_job_free(&old);
    slurm_job_free(&recent);
}

TEST(a_task_has_gpus_of_its_own_only_if_it_is_bound_to_them)
{
    assert_int_equal(slurm_gpus_of_task("gpu:per_task:2"), 2);
    assert_int_equal(slurm_gpus_of_task("gres/gpu:verbose,per_task:4+gres/nic:per_task:1"), 4);
    assert_int_equal(slurm_gpus_of_task("gres/nic:per_task:1+gres/gpu:none"), 0);
    assert_int_equal(slurm_gpus_of_task(""), 0);
}

static bool requeues(const char *version, const char *type, const char *mode, const char *answer)
{
    char *config = xasprintf("Configuration data as of 1\nPreemptMode             = %s\n"
                             "PreemptType             = preempt/%s\nSLURM_VERSION           = %s\n",
                             mode, type, version);
    struct slurm_preemption found = slurm_preemption_parse(config);
    free(config);
    return (found.is_by_partition || found.is_by_qos) && slurm_preemption_requeues(found, answer);
}

TEST(slurm_is_trusted_to_requeue_only_where_its_version_and_mode_say_so)
{
    static const char REQUEUE[] = "PartitionName=low\n   OverTimeLimit=NONE PreemptMode=REQUEUE\n";
    static const char CANCEL[] =
        "PartitionName=requeue\n   PreemptMode=CANCEL\n   Nodes=requeue1\n";
    assert_true(requeues("24.05.0", "partition_prio", "CANCEL", REQUEUE));
    assert_false(requeues("23.11.10", "partition_prio", "REQUEUE", REQUEUE));
    assert_false(requeues("26.05.3", "partition_prio", "REQUEUE", CANCEL));
    assert_true(requeues("25.05.1", "qos", "CANCEL", "requeue,within\n"));
    assert_true(requeues("25.05.1", "qos", "GANG,REQUEUE", "cluster\n"));
    assert_false(requeues("25.05.1", "qos", "CANCEL", "cluster\n"));
    assert_false(requeues("25.05.1", "qos", "REQUEUE", "cancel\n"));
    assert_false(requeues("25.05.1", "qos", "REQUEUE", ""));
}

TEST(each_way_of_ending_is_told_from_the_others)
{
    static const char PREEMPTED[] = "   PreemptEligibleTime=1000 PreemptTime=1100\n";
    static const struct {
        const char *state, *more;
        int restarts;
        enum slurm_fate fate;
    } cases[] = {
        {"RUNNING", "   PreemptEligibleTime=1000 PreemptTime=None\n", 1, SLURM_RUNS_ON},
        {"RUNNING", "   PreemptTime=900 SuspendTime=None\n", 1,
         SLURM_RUNS_ON}, /* an earlier run's */
        {"RUNNING", PREEMPTED, 1, SLURM_PREEMPTED},
        {"SIGNALING", PREEMPTED, 1, SLURM_PREEMPTED},
        {"COMPLETING", PREEMPTED, 1, SLURM_EVICTED},
        {"COMPLETING Reason=None", "", 2, SLURM_REQUEUED},
        {"COMPLETING Reason=TimeLimit", "", 1, SLURM_TIMED_OUT},
        {"COMPLETING Reason=NodeDown", "", 1, SLURM_NODE_FAILED},
        {"COMPLETING Reason=None", "", 1, SLURM_CANCELLED},
    };
    struct slurm_job start = parse("RUNNING", 1, "");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct slurm_job now = parse(cases[i].state, cases[i].restarts, cases[i].more);
        assert_int_equal(slurm_job_fate(&start, &now), cases[i].fate);
        slurm_job_free(&now);
    }
    slurm_job_free(&start);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gpus_are_counted_for_each_node_in_every_notation),
        cmocka_unit_test(steps_ask_for_a_total_of_gpus_only_where_slurm_needs_that),
        cmocka_unit_test(a_task_has_gpus_of_its_own_only_if_it_is_bound_to_them),
        cmocka_unit_test(slurm_is_trusted_to_requeue_only_where_its_version_and_mode_say_so),
        cmocka_unit_test(each_way_of_ending_is_told_from_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
