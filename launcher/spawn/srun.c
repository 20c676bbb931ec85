#include "launcher/spawn/srun.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

#include "launcher/spawn/tail.h"

void srun_command(const struct slurm_job *job, const struct host *node, struct strv *argv)
{
    /* Without --unbuffered, Slurm holds back whatever does not end in a newline. */
    strv_split(argv,
               "srun --nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap --whole --mem=0 "
               "--cpu-bind=none --mpi=none --export=ALL --unbuffered --quiet",
               " ");
    strv_take(argv, xasprintf("--nodelist=%s", node->name));
    if (node->slurm_part)
        strv_take(argv, xasprintf("--het-group=%d", node->slurm_part));
    if (node->allocated_gpus)
        strv_take(argv, xasprintf("--%s%d",
                                  job->needs_gpu_total[node->slurm_part] ? "gpus=" : "gres=gpu:",
                                  node->allocated_gpus));
    else if (slurm_job_has_gpus(job))
        strv_add(argv, "--gres=none");
}

void srun_environment(const struct slurm_job *job, struct strv *env)
{
    static const char OPTIONS[] =
        "@(SRUN_*|SLURM_@(GPUS*|GPU_BIND|GRES*|TRES_*|NTASKS*|NPROCS|CPUS_PER_*|CPU_BIND*|"
        "MEM_PER_*|MEM_BIND*|DISTRIBUTION|HOSTFILE|ARBITRARY_NODELIST|EXACT|EXCLUSIVE|HINT|"
        "LABELIO|STD*MODE|BCAST*|DEBUG|PTY_*))=*";
    for (char **variable = environ; *variable; variable++)
        if (fnmatch(OPTIONS, *variable, FNM_EXTMATCH) != 0)
            strv_add(env, *variable);
    if (slurm_job_has_gpus(job))
        strv_unsetenv(env, "CUDA_VISIBLE_DEVICES"); /* it speaks of the first node's */
}

struct capture *scontrol_show_job(struct children *children, const char *id, capture_cb *callback,
                                  void *context, struct error *error)
{
    struct strv env = {0};
    strv_add_all(&env, environ);
    strv_putenv(&env, "SLURM_TIME_FORMAT=%s");
    char *argv[] = {"scontrol", "--details", "show", "job", (char *)id, NULL};
    struct capture_request request = {
        .argv = argv, .env = env.items, .timeout_ms = SLURM_ANSWER_LIMIT_MS};
    struct capture *capture = capture_start(children, &request, callback, context, error);
    strv_free(&env);
    return capture;
}

int scontrol_check(const struct capture_result *result, struct error *error)
{
    if (result->timed_out)
        return error_set(error, "Slurm did not answer in %d s", SLURM_ANSWER_LIMIT_MS / 1000);
    if (!result->exit_code)
        return 0;
    char *words = tail_summary(&result->err);
    error_write(error, "scontrol failed with status %d: %s", result->exit_code, words);
    free(words);
    return -1;
}

int scontrol_read_job(const struct capture_result *result, struct slurm_job *job,
                      struct error *error)
{
    *job = (struct slurm_job){0};
    return scontrol_check(result, error) < 0
               ? -1
               : slurm_job_parse(buffer_text(&result->out), job, error);
}
