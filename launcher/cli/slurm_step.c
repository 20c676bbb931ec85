#include "launcher/cli/slurm_step.h"

#include <ctype.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "hostfiles/hostlist.h"
#include "launcher/os/peer.h"

#define FIRST_SPECIAL_STEP 0xfffffff0 /* the batch script's, or salloc's own shell */

enum {
    FIRST_PORT = 20000, /* up to 29399: below torchrun's, and those that the kernel hands out */
    PORT_COUNT = 9400,
    PORTS_PER_JOB = 97,
    FIRST_TASK_WAIT_MS = 2000,
    FIRST_TASK_POLL_US = 2000,
};

int64_t slurm_variable(const char *name)
{
    const char *value = getenv(name);
    return value ? (uint32_t)strtoll(value, NULL, 10) : 0; /* all have 32 bits in Slurm */
}

/* Under `srun --pty bash` the other tasks are idle shells. */
bool slurm_step_is_ours(void)
{
    return getenv("SLURM_STEP_ID") && slurm_variable("SLURM_STEP_ID") < FIRST_SPECIAL_STEP &&
           getenv("SLURM_STEP_NODELIST") &&
           (!getenv("SLURM_PTY_PORT") || slurm_variable("SLURM_STEP_NUM_TASKS") == 1);
}

/* The others may not just exit, since `srun --wait` would then kill the job. They connect to the
 * first task, which accepts nobody, so they are woken when it ends. */
static void wait_unless_first(const char *step)
{
    struct sockaddr_un address = peer_address("ddlaunch-%s", step);
    const struct sockaddr *name = (const struct sockaddr *)&address;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!slurm_variable("SLURM_LOCALID")) {
        if (bind(fd, name, sizeof address) == 0)
            listen(fd, SOMAXCONN);
        return;
    }
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    int64_t deadline_ms = clock_now_ms() + FIRST_TASK_WAIT_MS;
    while (connect(fd, name, sizeof address) < 0 && clock_now_ms() < deadline_ms)
        usleep(FIRST_TASK_POLL_US);
    if (peer_is_own_user(fd, NULL))
        recv(fd, &(char){0}, 1, 0);
    _exit(0);
}

/* The variable lists a mask for each of the node's tasks, as in "0x0F,0xF0". */
static void take_all_tasks_cpus(void)
{
    const char *type = getenv("SLURM_CPU_BIND_TYPE"), *list = getenv("SLURM_CPU_BIND_LIST");
    struct strv masks = {0};
    cpu_set_t cpus;
    if (!type || !list || !text_starts_with(type, "mask_cpu") ||
        sched_getaffinity(0, sizeof cpus, &cpus) < 0)
        return;
    strv_split(&masks, list, ",");
    for (size_t i = 0; i < masks.count; i++) {
        const char *mask = masks.items[i], *digit = mask + strlen(mask);
        for (size_t cpu = 0; digit-- > mask && isxdigit((unsigned char)*digit); cpu += 4)
            for (size_t bit = 0; bit < 4; bit++)
                if (strtol((char[]){*digit, 0}, NULL, 16) >> bit & 1)
                    CPU_SET(cpu + bit, &cpus);
    }
    sched_setaffinity(0, sizeof cpus, &cpus);
    strv_free(&masks);
}

/* The settings keep pointers to the value, so it lives in the launch's arena. */
static void imply(struct flags *flags, enum flag flag, struct arena *arena, char *value)
{
    char **items = arena_array(arena, 2, sizeof *items);
    items[0] = value;
    if (!flags->values[flag].count)
        flags->values[flag] = (struct strv){items, 1};
}

static int imply_meeting_place(struct flags *flags, struct arena *arena, struct error *error)
{
    struct strv nodes = {0};
    int result = hostlist_expand(getenv("SLURM_STEP_NODELIST"), &nodes, error);
    int64_t port = FIRST_PORT + (slurm_variable("SLURM_JOB_ID") * PORTS_PER_JOB +
                                 slurm_variable("SLURM_STEP_ID")) %
                                    PORT_COUNT;
    if (result == 0)
        imply(flags, FLAG_MASTER_ADDR, arena, arena_strdup(arena, nodes.items[0]));
    imply(flags, FLAG_MASTER_PORT, arena, arena_printf(arena, "%d", (int)port));
    strv_free(&nodes);
    return result < 0 ? error_prefix(error, "SLURM_STEP_NODELIST") : 0;
}

int slurm_step_settings(const struct flags *flags, struct launch *launch, struct error *error)
{
    if (flags_get(flags, FLAG_HOSTS) || flags_get(flags, FLAG_EXCLUDE_HOSTS))
        return error_set(error, "under srun, give -w and -x to srun, or leave srun out");
    struct arena *arena = &launch->arena;
    /* A task that is confined to its own GPUs cannot run the others' ranks. */
    const char *bindings = getenv("SLURMD_TRES_BIND");
    int own_gpus = slurm_gpus_of_task(bindings ? bindings : "");
    int count = (int)slurm_variable(own_gpus ? "SLURM_STEP_NUM_TASKS" : "SLURM_STEP_NUM_NODES");
    int place = (int)slurm_variable(own_gpus ? "SLURM_PROCID" : "SLURM_NODEID");
    char *step =
        arena_printf(arena, "slurm-%s.%s", getenv("SLURM_JOB_ID"), getenv("SLURM_STEP_ID"));
    if (!own_gpus) {
        wait_unless_first(step);
        take_all_tasks_cpus();
    }
    struct flags implied = *flags;
    imply(&implied, FLAG_NNODES, arena, arena_printf(arena, "%d", count));
    imply(&implied, FLAG_NODE_RANK, arena, arena_printf(arena, "%d", place));
    imply(&implied, FLAG_RDZV_ID, arena, step);
    if ((count > 1 && imply_meeting_place(&implied, arena, error) < 0) ||
        settings_rendezvous(&implied, launch, error) < 0)
        return -1;
    if (launch->job.policy.max_nodes != count)
        return error_set(error, "--nnodes is %s, but srun has started %d",
                         flags_get(flags, FLAG_NNODES), count);
    launch->acts_as_torchrun = false;
    struct host *host = launch->hosts.items;
    host->allocated_gpus = own_gpus ? own_gpus : (int)slurm_variable("SLURM_GPUS_ON_NODE");
    if (getenv("SLURMD_NODENAME")) {
        free(host->name);
        host->name = xstrdup(getenv("SLURMD_NODENAME"));
    }
    return 0;
}
