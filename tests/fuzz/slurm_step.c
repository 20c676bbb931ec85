/* An input is the values of srun's variables, one on each line. */
#include "launcher/cli/slurm_step.h"

#include <string.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

static const char *const names[] = {
    "SLURM_JOB_ID",        "SLURM_STEP_ID",        "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES",
    "SLURM_NODEID",        "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",        "SLURM_GPUS_ON_NODE",
    "SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_LIST",  "SLURMD_NODENAME",     "SLURMD_TRES_BIND",
    "SLURM_GPUS_PER_TASK", "SLURM_PTY_PORT"};

/* In place of the real one, which would look the input's host names up. */
int settings_rendezvous(const struct flags *flags, struct launch *launch, struct error *error)
{
    int port = 1;
    REQUIRE(flags_get_int(flags, FLAG_MASTER_PORT, 1024, UINT16_MAX, &port, error) == 0);
    REQUIRE(hosts_add_list(&launch->hosts, "here", error) == 0);
    return flags_get_int(flags, FLAG_NNODES, 1, NODE_LIMIT, &launch->job.policy.max_nodes, error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = xstrndup((const char *)data, size), *rest = text;
    struct strv env = {0};
    /* The step's socket is named after the job, and must not be a real job's. */
    strv_setenv(&env, names[0], "%.30s-fuzz%d", strsep(&rest, "\n"), getpid());
    for (size_t i = 1; i < COUNT_OF(names) && rest; i++) {
        const char *value = strsep(&rest, "\n");
        if (*value)
            strv_setenv(&env, names[i], "%s", value);
    }
    char **real = environ;
    environ = env.items;
    struct launch launch = {0};
    int step_socket = dup(STDERR_FILENO); /* the number that it will get, and keep for good */
    close(step_socket);
    if (slurm_step_is_ours() &&
        slurm_step_settings(&(struct flags){0}, &launch, &(struct error){0}) == 0)
        REQUIRE(launch.hosts.count == 1 && launch.hosts.items->name);
    close(step_socket);
    environ = real;
    hosts_free(&launch.hosts);
    arena_free(&launch.arena);
    strv_free(&env);
    free(text);
    return 0;
}
