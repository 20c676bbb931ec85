#include "launcher/agent/container_plan.h"

#include <fnmatch.h>
#include <sched.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/agent/log_folders.h"

/* A folder that cannot be made is left to the program, which may not need it. */
static bool share_folder(struct container_plan *plan, const char *path)
{
    struct error unused;
    if (!path || *path != '/' || file_make_directories(path, 0777, &unused) < 0)
        return false;
    if (!strv_contains(&plan->run.folders, path))
        strv_add(&plan->run.folders, path);
    return true;
}

static void share_caches(struct container_plan *plan, const struct prepared *node)
{
    static const char *const names[] = {"HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"};
    const char *caches = prepared_variable(node, "XDG_CACHE_HOME"), *home = getenv("HOME");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *path = prepared_variable(node, names[i]);
        if (!path && i == 0 && (caches || home))
            path = arena_printf(&plan->arena, "%s/%shuggingface", caches ? caches : home,
                                caches ? "" : ".cache/");
        if (share_folder(plan, path))
            strv_setenv(&plan->run.variables, names[i], "%s", path);
    }
}

/* The node's settings for its network and its Slurm job. The rest describes its own software. */
static void pass_variables(struct container_plan *plan, const struct prepared *node)
{
    for (char **entry = environ; *entry; entry++)
        if (fnmatch("@(NCCL|GLOO|UCX|FI|SLURM|SLURMD|TORCH_NCCL)_*", *entry, FNM_EXTMATCH) == 0 &&
            fnmatch("NCCL_@(HOME|ROOT*|*_DIR|VERSION|*_FILE)=*", *entry, FNM_EXTMATCH) != 0)
            strv_take(&plan->run.variables, xstrndup(*entry, strcspn(*entry, "=")));
    for (size_t i = 0; i < node->nccl_conf.count; i++)
        if (text_starts_with(node->nccl_conf.items[i], "NCCL_") &&
            strchr(node->nccl_conf.items[i], '=') &&
            !strv_getenv(&node->env, node->nccl_conf.items[i]) &&
            !strv_getenv(&plan->run.variables, node->nccl_conf.items[i]))
            strv_add(&plan->run.variables, node->nccl_conf.items[i]);
    strv_add_all(&plan->client_env, environ);
    for (size_t i = 0; i < node->env.count; i++)
        if (text_starts_with(node->env.items[i], "DOCKER_"))
            strv_putenv(&plan->client_env, node->env.items[i]);
}

/* By UUID, since an index inside a Slurm job may count only the job's own GPUs. */
static int choose_gpus(struct container_plan *plan, const struct prepared *node,
                       struct error *error)
{
    const char *visible = strv_getenv(&node->env, "CUDA_VISIBLE_DEVICES");
    if (*node->gpus.problem && (!visible || *visible))
        return error_set(error, "cannot tell which GPUs the container should get (%s)",
                         node->gpus.problem);
    if (node->gpus.count)
        plan->run.gpus =
            visible || node->job->is_under_slurm ? gpus_join_uuids(&node->gpus) : xstrdup("all");
    gpus_list_devices(&node->gpus, &plan->run.gpu_devices);
    return 0;
}

static char *list_own_cpus(void)
{
    struct buffer list = {0};
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) < 0)
        return NULL;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus))
            buffer_printf(&list, "%s%d", list.length ? "," : "", cpu);
    return buffer_take(&list);
}

/* The caller's programs and folders mean nothing in the image, and its GPUs are numbered anew. */
static void describe_job(struct container_plan *plan, const struct prepared *node)
{
    struct channel_message message = {.type = CHANNEL_JOB, .job = *node->job};
    struct job *job = &message.job;
    job->is_contained = true;
    job->outlives_channel = false;
    job->image = job->caller_path = job->caller_python = job->gpus = "";
    job->workdir = node->workdir;
    job->place_env = job->given_env = (struct strv){0};
    strv_add_all(&job->given_env, node->job->given_env.items);
    strv_unsetenv(&job->given_env, "CUDA_VISIBLE_DEVICES");
    plan->job = channel_copy(&message, &plan->arena);
    strv_free(&job->given_env);
}

/* A relative path may lead out of the working directory. */
static void share_log_dir(struct container_plan *plan, const char *log_dir)
{
    struct error unused; /* the agent in the container runs into it too */
    char *path =
        file_make_directories(log_dir, 0777, &unused) == 0 ? realpath(log_dir, NULL) : NULL;
    if (share_folder(plan, path))
        plan->job.job.log_dir = arena_strdup(&plan->arena, path);
    free(path);
}

static int share_logs(struct container_plan *plan, const struct prepared *node, struct error *error)
{
    if (*node->job->log_dir) {
        share_log_dir(plan, node->job->log_dir);
        return 0;
    }
    if (log_folders_make_root(node->job, &node->env, &plan->log_folder, error) < 0)
        return -1;
    share_folder(plan, plan->log_folder);
    strv_setenv(&plan->run.variables, LOG_PARENT_VARIABLE, "%s", plan->log_folder);
    return 0;
}

int container_plan_make(struct container_plan *plan, const struct prepared *node,
                        struct error *error)
{
    const struct job *job = node->job;
    char *self = realpath("/proc/self/exe", NULL);
    *plan = (struct container_plan){0};
    plan->run = (struct docker_run){
        .image = job->image,
        .name = arena_printf(&plan->arena, "ddlaunch-%08x", randombytes_random()),
        .agent_path = arena_strdup(&plan->arena, self),
        .workdir = node->workdir,
        .arguments = &job->docker_arguments,
        .cpus = job->is_under_slurm ? list_own_cpus() : NULL,
    };
    free(self);
    if (!plan->run.agent_path)
        return error_errno(error, "cannot find the agent's own file");
    if (strcmp(node->workdir, "/") == 0)
        return error_set(error, "--image mounts the working directory, which cannot be /");
    share_folder(plan, node->workdir);
    share_caches(plan, node);
    pass_variables(plan, node);
    describe_job(plan, node);
    return choose_gpus(plan, node, error) < 0 ? -1 : share_logs(plan, node, error);
}

void container_plan_free(struct container_plan *plan)
{
    if (plan->log_folder)
        rmdir(plan->log_folder); /* unless it holds logs */
    free(plan->log_folder);
    docker_run_free(&plan->run);
    strv_free(&plan->client_env);
    arena_free(&plan->arena);
}
