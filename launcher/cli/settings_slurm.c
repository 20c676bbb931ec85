/* A launch inside a Slurm allocation. */
#include "launcher/cli/settings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "hostfiles/hostlist.h"
#include "launcher/cli/slurm_step.h"
#include "launcher/spawn/srun.h"
#include "launcher/sync/tree.h"

enum { DDTRAIN_SAVE_BEFORE_MS = 120000, SHARE_OF_TIME_LIMIT = 4 };

struct inquiry {
    struct event_base *base;
    struct children *children;
    struct slurm_job *job;
    struct error *error;
    int result;
    bool manages_gpus;
};

static void job_shown_cb(void *context, const struct capture_result *result)
{
    struct inquiry *inquiry = context;
    inquiry->result = scontrol_read_job(result, inquiry->job, inquiry->error);
    event_base_loopbreak(inquiry->base);
}

static void resources_shown_cb(void *context, const struct capture_result *result)
{
    struct inquiry *inquiry = context;
    inquiry->manages_gpus = strstr(buffer_text(&result->out), "gpu") != NULL;
    event_base_loopbreak(inquiry->base);
}

/* The last task of an array has the array's own number, which would name all of its tasks. */
static const char *job_id(struct arena *arena)
{
    const char *array = getenv("SLURM_ARRAY_JOB_ID"), *task = getenv("SLURM_ARRAY_TASK_ID");
    return array && task ? arena_printf(arena, "%s_%s", array, task) : getenv("SLURM_JOB_ID");
}

static int describe_job(struct inquiry *inquiry, const char *id)
{
    if (!scontrol_show_job(inquiry->children, id, job_shown_cb, inquiry, inquiry->error))
        return -1;
    event_base_dispatch(inquiry->base);
    return inquiry->result;
}

/* Slurm may leave other jobs' GPUs in sight. Where it does not manage GPUs, they are ours. */
static void hide_unallocated_gpus(struct inquiry *inquiry, struct hosts *hosts)
{
    struct strv without = {0};
    for (size_t i = 0; i < hosts->count; i++)
        if (!hosts->items[i].allocated_gpus)
            strv_add(&without, hosts->items[i].name);
    char *names = hostlist_fold(&without);
    /* With --all, a hidden partition or SINFO_PARTITION leaves no node out. */
    char *argv[] = {"sinfo", "--all", "--noheader", "--format=%G", "--nodes", names, NULL};
    struct capture_request request = {.argv = argv, .timeout_ms = SLURM_ANSWER_LIMIT_MS};
    if (without.count && !inquiry->job->has_gpu_share &&
        capture_start(inquiry->children, &request, resources_shown_cb, inquiry, inquiry->error))
        event_base_dispatch(inquiry->base);
    for (size_t i = 0; i < hosts->count && inquiry->manages_gpus; i++)
        if (!hosts->items[i].allocated_gpus)
            strv_putenv(&hosts->items[i].env, "CUDA_VISIBLE_DEVICES=");
    free(names);
    strv_free(&without);
}

static int use_allocation(const struct flags *flags, struct launch *launch, struct error *error)
{
    const struct slurm_job *job = &launch->slurm.job;
    if (!slurm_job_is_live(job) || !job->nodes.count)
        return error_set(error, "Slurm job %s is %s; unset SLURM_JOB_ID to run outside it",
                         launch->slurm.id, job->state);
    if (flags_get(flags, FLAG_INCLUDE))
        return error_set(error, "Slurm chooses the GPUs; -w, -x and --exclude can leave some out");
    launch->hosts.items = xcalloc(job->nodes.count, sizeof *launch->hosts.items);
    for (const struct host *node = job->nodes.items; node < job->nodes.items + job->nodes.count;
         node++)
        launch->hosts.items[launch->hosts.count++] =
            (struct host){.name = xstrdup(node->name),
                          .allocated_gpus = node->allocated_gpus,
                          .slurm_part = node->slurm_part};
    if (settings_hosts(flags, launch, error) < 0)
        return -1;
    launch->spawner = SPAWNER_SRUN;
    launch->job.outlives_channel = false;
    /* srun must not see it, but programs size their data loaders by it. */
    if (getenv("SLURM_CPUS_PER_TASK"))
        strv_setenv(&launch->job.carried_env, "SLURM_CPUS_PER_TASK", "%s",
                    getenv("SLURM_CPUS_PER_TASK"));
    return 0;
}

static const char *find_ddtrain_checkpoints(const struct flags *flags, struct arena *arena)
{
    const char *out = NULL, *workdir = flags_get(flags, FLAG_WORKDIR);
    for (char *const *word = flags->command.items; *word; word++)
        if (strcmp(*word, "--out") == 0 || text_starts_with(*word, "--out="))
            out = strchr(*word, '=') ? strchr(*word, '=') + 1 : word[1];
    if (!out || strcmp(basename(flags->command.items[0]), "ddtrain") != 0)
        return NULL;
    char *folder = tree_expand_home(workdir && *out != '/' ? workdir : "");
    const char *checkpoints =
        arena_printf(arena, "%s%s%s/checkpoints", folder, *folder ? "/" : "", out);
    free(folder);
    return checkpoints;
}

static int set_saving(const struct flags *flags, struct launch *launch, struct error *error)
{
    const struct slurm_job *job = &launch->slurm.job;
    int64_t *before_ms = &launch->slurm.save_before_ms;
    int64_t limit_ms = job->has_time_limit ? 1000 * (job->end_s - job->start_s) : INT64_MAX;
    launch->slurm.checkpoints = find_ddtrain_checkpoints(flags, &launch->arena);
    if (launch->slurm.checkpoints)
        *before_ms = limit_ms / SHARE_OF_TIME_LIMIT < DDTRAIN_SAVE_BEFORE_MS
                         ? limit_ms / SHARE_OF_TIME_LIMIT
                         : DDTRAIN_SAVE_BEFORE_MS;
    if (flags_get_duration(flags, FLAG_SAVE_BEFORE, before_ms, error) < 0)
        return -1;
    return *before_ms < limit_ms
               ? 0
               : error_set(error, "--save-before %s leaves nothing of the job's %g s",
                           flags_get(flags, FLAG_SAVE_BEFORE), (double)limit_ms / 1000);
}

static bool has_own_rendezvous(const struct flags *flags)
{
    return flags_get(flags, FLAG_STANDALONE) || flags_get(flags, FLAG_RDZV_BACKEND) ||
           flags_get(flags, FLAG_RDZV_ENDPOINT) || flags_get(flags, FLAG_NODE_RANK) ||
           flags_get(flags, FLAG_MASTER_ADDR);
}

/* With a command on each node the job can do without scontrol, which a container may lack. */
static int set_nodes(const struct flags *flags, struct launch *launch, struct inquiry *inquiry)
{
    struct error *error = inquiry->error;
    if (has_own_rendezvous(flags) || slurm_step_is_ours()) {
        if ((has_own_rendezvous(flags) ? settings_rendezvous : slurm_step_settings)(flags, launch,
                                                                                    error) < 0)
            return -1;
        if (describe_job(inquiry, launch->slurm.id) < 0)
            slurm_job_free(&launch->slurm.job);
        else if (!launch->acts_as_torchrun && !slurm_job_has_gpus(&launch->slurm.job))
            hide_unallocated_gpus(inquiry, &launch->hosts);
        return 0;
    }
    if (describe_job(inquiry, launch->slurm.id) < 0)
        return error_prefix(error, "cannot use Slurm job %s (unset SLURM_JOB_ID to run outside it)",
                            launch->slurm.id);
    if (use_allocation(flags, launch, error) < 0)
        return -1;
    hide_unallocated_gpus(inquiry, &launch->hosts);
    return 0;
}

int settings_slurm(const struct flags *flags, struct launch *launch, struct error *error)
{
    struct event_base *base = event_base_new();
    struct inquiry inquiry = {
        .base = base, .children = children_create(base), .job = &launch->slurm.job, .error = error};
    launch->job.is_under_slurm = true;
    launch->slurm.id = job_id(&launch->arena);
    launch->slurm.is_first = !slurm_variable("SLURM_PROCID");
    int result = set_nodes(flags, launch, &inquiry);
    children_destroy(inquiry.children);
    event_base_free(base);
    if (result < 0 || set_saving(flags, launch, error) < 0)
        return -1;
    /* Our own output is the batch script's log, under its real name, unless it was redirected. */
    for (int fd = 1; fd <= 2 && launch->slurm.job.is_batch; fd++) {
        char *path = realpath(fd == 1 ? "/proc/self/fd/1" : "/proc/self/fd/2", NULL);
        if (path && fcntl(fd, F_GETFL) & O_APPEND)
            strv_add(&launch->slurm.job.logs, path);
        free(path);
    }
    return 0;
}
