#include "launcher/keeper/slurm_requeue.h"

#include <signal.h>

#include "launcher/spawn/srun.h"

static bool run(struct slurm_requeue *requeue, char *const *argv, capture_cb *callback,
                struct error *error)
{
    struct capture_request request = {.argv = argv, .timeout_ms = SLURM_ANSWER_LIMIT_MS};
    requeue->command = capture_start(requeue->children, &request, callback, requeue, error);
    return requeue->command;
}

/* The teardown that the command starts may reach the command itself. */
static void requested_cb(void *context, const struct capture_result *result)
{
    struct slurm_requeue *requeue = context;
    struct error error;
    requeue->command = NULL;
    bool has_failed = scontrol_check(result, &error) < 0 && result->exit_code != 128 + SIGTERM;
    requeue->callback(requeue->context, has_failed ? error.text : NULL);
}

static void request(struct slurm_requeue *requeue)
{
    struct error error;
    if (!run(requeue, (char *[]){"scontrol", "requeue", (char *)requeue->id, NULL}, requested_cb,
             &error))
        requeue->callback(requeue->context, error.text);
}

static void script_ended_cb(void *context, const struct capture_result *result)
{
    if (result->timed_out || (result->exit_code && result->exit_code != 128 + SIGTERM))
        request(context);
    else
        requested_cb(context, result);
}

/* In any doubt we ask for the requeue, since one run too many is better than none. */
static void try_first(struct slurm_requeue *requeue, char *const *argv, capture_cb *callback)
{
    struct error unused;
    if (!run(requeue, argv, callback, &unused))
        request(requeue);
}

static void mode_shown_cb(void *context, const struct capture_result *result)
{
    struct slurm_requeue *requeue = context;
    char *end_script[] = {"scancel", "--batch", "--signal=TERM", (char *)requeue->id, NULL};
    if (slurm_preemption_requeues(requeue->preemption, buffer_text(&result->out)))
        try_first(requeue, end_script, script_ended_cb);
    else
        request(requeue);
}

static void config_shown_cb(void *context, const struct capture_result *result)
{
    struct slurm_requeue *requeue = context;
    const struct slurm_job *job = requeue->job;
    char *partition[] = {"scontrol", "--all", "show", "partition", job->partition, NULL};
    char *qos[] = {"sacctmgr", "--noheader", "--parsable2",        "show",
                   "qos",      job->qos,     "format=PreemptMode", NULL};
    requeue->preemption = slurm_preemption_parse(buffer_text(&result->out));
    if (requeue->preemption.is_by_partition && job->partition)
        try_first(requeue, partition, mode_shown_cb);
    else if (requeue->preemption.is_by_qos && job->qos)
        try_first(requeue, qos, mode_shown_cb);
    else
        request(requeue);
}

void slurm_requeue_start(struct slurm_requeue *requeue, bool is_in_grace_time)
{
    if (is_in_grace_time)
        try_first(requeue, (char *[]){"scontrol", "show", "config", NULL}, config_shown_cb);
    else
        request(requeue);
}

void slurm_requeue_cancel(struct slurm_requeue *requeue)
{
    capture_cancel(requeue->command);
    requeue->command = NULL;
}
