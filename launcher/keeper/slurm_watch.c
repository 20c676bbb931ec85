#include "launcher/keeper/slurm_watch.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "launcher/keeper/slurm_logs.h"
#include "launcher/keeper/slurm_requeue.h"
#include "launcher/spawn/srun.h"
#include "rendezvous/timer.h"

enum {
    TICK_MS = 200,
    LAST_SECONDS = 2,    /* before the time limit, kept for requeueing */
    TEARDOWN_MS = 15000, /* from the verdict until Slurm ends a job that is requeued */
    QUESTION_TRIES = 3,
    REQUEUE_LIMIT = 100, /* for a program whose progress we can only guess */
};

struct slurm_watch {
    struct keeper *keeper;
    const struct launch *launch;
    struct timer *tick;
    struct slurm_logs *logs;
    enum { WATCHING, STOPPING, JUDGING, JUDGED, REQUEUEING, AWAITING_TEARDOWN, DONE } phase;

    struct slurm_requeue requeue;
    struct capture *question;
    bool must_ask;
    int tries;
    enum slurm_fate fate;
    struct error silence; /* why Slurm's last answer is missing, or "" */
    int64_t end_s;        /* the time limit, as last heard; 0 for none */
    bool is_near_limit, will_requeue;

    bool *is_signalled;   /* for each site: it has had SIGTERM */
    int64_t signalled_ms; /* the first SIGTERM to anyone */
    bool has_own_signal, has_other_signal;

    int64_t started_ms, printed_ms, stopped_ms;
    bool is_unsaved;
    long first_checkpoint;
};

/* ---- Progress ---- */

static long newest_checkpoint(const char *folder)
{
    long newest = 0;
    DIR *files = folder ? opendir(folder) : NULL;
    for (const struct dirent *entry; files && (entry = readdir(files));)
        if (text_starts_with(entry->d_name, "step-") && text_ends_with(entry->d_name, ".ckpt")) {
            long step = strtol(entry->d_name + strlen("step-"), NULL, 10);
            newest = step > newest ? step : newest;
        }
    if (files)
        closedir(files);
    return newest;
}

/* Why another run would get no further than this one, or NULL. */
static const char *lack_of_progress(const struct slurm_watch *watch)
{
    const char *checkpoints = watch->launch->slurm.checkpoints;
    if (!watch->launch->slurm.is_first)
        return NULL; /* rank 0's node decides */
    if (checkpoints)
        return newest_checkpoint(checkpoints) > watch->first_checkpoint
                   ? NULL
                   : "this run has added no checkpoint";
    if (watch->is_unsaved)
        return "a rank was killed instead of saving";
    if (!watch->printed_ms || 2 * watch->printed_ms < watch->started_ms + watch->stopped_ms)
        return "the ranks printed nothing in the second half of this run, and may be stuck";
    return watch->launch->slurm.job.restarts < REQUEUE_LIMIT ? NULL : "it has had 100 runs";
}

/* ---- Words ---- */

static const char *describe(const struct slurm_watch *watch, int *exit_code)
{
    static const struct {
        int exit_code;
        const char *text;
    } fates[] = {
        [SLURM_RUNS_ON] = {128 + SIGTERM, "stopped by SIGTERM"},
        [SLURM_PREEMPTED] = {EXIT_PREEMPTED, "preempted by Slurm"},
        [SLURM_EVICTED] = {EXIT_PREEMPTED, "preempted by Slurm, and ended by it or by scancel"},
        [SLURM_REQUEUED] = {EXIT_PREEMPTED, "preempted, or requeued for a failed node or by a "
                                            "command: Slurm will run the job again"},
        [SLURM_TIMED_OUT] = {128 + SIGTERM, "stopped by Slurm at the time limit"},
        [SLURM_NODE_FAILED] = {EXIT_OWN_FAILURE, "stopped by Slurm, since a node has failed"},
        [SLURM_CANCELLED] = {128 + SIGTERM, "cancelled with scancel"},
    };
    bool is_our_stop = watch->fate == SLURM_RUNS_ON && watch->is_near_limit;
    *exit_code = is_our_stop ? EXIT_PREEMPTED : fates[watch->fate].exit_code;
    return is_our_stop ? "stopped shortly before Slurm's time limit" : fates[watch->fate].text;
}

static const char *why_not_requeued(const struct slurm_watch *watch)
{
    const struct slurm_job *job = &watch->launch->slurm.job;
    if (!job->is_batch)
        return "it is not a batch job";
    if (!job->may_requeue)
        return "--no-requeue, or the cluster's default, forbids it";
    if (*watch->silence.text)
        return watch->silence.text; /* it may have been cancelled meanwhile */
    return watch->fate == SLURM_PREEMPTED ? NULL : lack_of_progress(watch);
}

static void judge(struct slurm_watch *watch)
{
    struct keeper *keeper = watch->keeper;
    watch->phase = JUDGED;
    if (watch->fate == SLURM_RUNS_ON && !watch->is_near_limit && !watch->signalled_ms)
        return;
    struct buffer text = {0};
    buffer_add_text(&text, describe(watch, &keeper->exit_code));
    if (watch->fate == SLURM_PREEMPTED || (watch->fate == SLURM_RUNS_ON && watch->is_near_limit)) {
        const char *obstacle = watch->has_own_signal && !watch->is_signalled[0]
                                   ? "ddlaunch was told to stop"
                                   : why_not_requeued(watch);
        watch->will_requeue = !obstacle;
        if (obstacle)
            buffer_printf(&text, "; not requeued: %s", obstacle);
        else if (watch->launch->slurm.is_first)
            buffer_printf(&text, "; requeueing job %s", watch->launch->slurm.id);
    }
    free(keeper->verdict);
    keeper->verdict = buffer_take(&text);
}

/* ---- Stopping ---- */

static void stop(struct slurm_watch *watch)
{
    struct keeper *keeper = watch->keeper;
    int exit_code;
    const char *text = describe(watch, &exit_code);
    /* With no word from Slurm, a signal that came to everyone is still its doing. */
    bool is_patient = watch->fate != SLURM_RUNS_ON || watch->is_near_limit ||
                      (*watch->silence.text && watch->has_own_signal && watch->is_signalled[0]);
    watch->phase = STOPPING;
    watch->stopped_ms = clock_now_ms();
    for (size_t i = 0; i < keeper->count; i++)
        site_send(&keeper->sites[i],
                  &(struct channel_message){.type = CHANNEL_PATIENCE, .number = is_patient});
    if (exit_code == EXIT_PREEMPTED && watch->launch->slurm.is_first)
        notices_say(keeper->notices, "%s; waiting for the ranks to save", text);
    ending_stop(keeper, SIGTERM, exit_code, text);
}

/* Stopping any sooner would signal ranks that are about to get Slurm's own signal. */
static bool has_signal_spread(const struct slurm_watch *watch)
{
    const struct keeper *keeper = watch->keeper;
    size_t waiting = 0, signalled = 0;
    for (size_t i = 0; i < keeper->count; i++) {
        waiting += keeper->sites[i].state == SITE_READY && !watch->is_signalled[i];
        signalled += watch->is_signalled[i];
    }
    return !waiting || (watch->fate == SLURM_RUNS_ON && !signalled) ||
           clock_now_ms() - watch->signalled_ms >= SLURM_SPREAD_MS;
}

static bool is_time_to_save(const struct slurm_watch *watch)
{
    int64_t before_ms = watch->launch->slurm.save_before_ms;
    return before_ms && watch->end_s && 1000 * (watch->end_s - time(NULL)) <= before_ms;
}

/* ---- Asking ---- */

static void advance(struct slurm_watch *watch);

static void answer_cb(void *context, const struct capture_result *result)
{
    struct slurm_watch *watch = context;
    struct slurm_job now;
    watch->question = NULL;
    if (scontrol_read_job(result, &now, &watch->silence) == 0) {
        *watch->silence.text = '\0';
        watch->tries = 0;
        watch->fate = slurm_job_fate(&watch->launch->slurm.job, &now);
        if (watch->fate == SLURM_RUNS_ON) /* the limit may have been extended */
            watch->end_s = now.has_time_limit ? now.end_s : 0;
    } else {
        watch->must_ask |= ++watch->tries < QUESTION_TRIES; /* Slurm signals scontrol too */
    }
    slurm_job_free(&now);
    if (watch->phase == WATCHING && !watch->must_ask && !watch->signalled_ms)
        watch->is_near_limit = is_time_to_save(watch) && !watch->keeper->doomed_ms;
    advance(watch);
}

static void ask(struct slurm_watch *watch)
{
    watch->must_ask = false;
    if (watch->launch->slurm.job.state)
        watch->question =
            scontrol_show_job(watch->keeper->setting.children, watch->launch->slurm.id, answer_cb,
                              watch, &watch->silence);
    else
        error_write(&watch->silence, "scontrol is out of reach");
}

static void requeued_cb(void *context, const char *failure)
{
    struct slurm_watch *watch = context;
    watch->phase = failure ? DONE : AWAITING_TEARDOWN;
    if (failure)
        notices_say(watch->keeper->notices, "the job could not be requeued: %s", failure);
}

static void requeue(struct slurm_watch *watch)
{
    const struct launch *launch = watch->launch;
    slurm_logs_follow(watch->logs);
    watch->has_own_signal = false;
    watch->phase = launch->slurm.is_first ? REQUEUEING : AWAITING_TEARDOWN;
    watch->requeue = (struct slurm_requeue){.children = watch->keeper->setting.children,
                                            .id = launch->slurm.id,
                                            .job = &launch->slurm.job,
                                            .callback = requeued_cb,
                                            .context = watch};
    if (launch->slurm.is_first)
        slurm_requeue_start(&watch->requeue, watch->fate == SLURM_PREEMPTED);
}

static void advance(struct slurm_watch *watch)
{
    if (watch->must_ask && !watch->question && watch->phase < JUDGED)
        ask(watch);
    if (watch->question)
        return;
    if (watch->phase == WATCHING &&
        (watch->signalled_ms ? has_signal_spread(watch) : watch->is_near_limit))
        stop(watch);
    if (watch->phase == JUDGING) {
        judge(watch);
        timer_once(watch->keeper->check, 0);
    }
}

static void tick_cb(void *context)
{
    struct slurm_watch *watch = context;
    struct keeper *keeper = watch->keeper;
    slurm_logs_follow(watch->logs);
    if (watch->phase == WATCHING && !watch->question && !keeper->doomed_ms &&
        is_time_to_save(watch))
        watch->must_ask = true;
    if (watch->phase == STOPPING && watch->is_near_limit && watch->end_s && !keeper->forced_ms &&
        time(NULL) >= watch->end_s - LAST_SECONDS)
        ending_stop(keeper, SIGKILL, 0, "");
    advance(watch);
}

/* ---- The keeper's calls ---- */

static void note_signal(struct slurm_watch *watch)
{
    if (watch->signalled_ms)
        return;
    watch->signalled_ms = clock_now_ms();
    watch->must_ask = true;
}

void slurm_watch_hear(struct slurm_watch *watch, const struct site *site,
                      const struct channel_message *message)
{
    if (!watch)
        return;
    if (message->type == CHANNEL_OUTPUT && message->bytes.length && watch->phase == WATCHING) {
        watch->printed_ms = clock_now_ms();
    } else if (message->type == CHANNEL_UNSAVED && watch->phase == STOPPING) {
        watch->is_unsaved = true;
    } else if (message->type == CHANNEL_SIGNALLED && message->number != SIGTERM) {
        watch->has_other_signal = true; /* with --signal, it may stand for a preemption */
    } else if (message->type == CHANNEL_SIGNALLED) {
        watch->is_signalled[site->position] = true;
        note_signal(watch);
        advance(watch);
    }
}

bool slurm_watch_takes_signal(struct slurm_watch *watch, int number)
{
    if (!watch)
        return false;
    /* As a task of a step we get just what the ranks get. */
    if (number == SIGUSR1 || number == SIGUSR2)
        return watch->launch->spawner == SPAWNER_LOCAL && getenv("SLURM_STEP_ID");
    if (number != SIGTERM)
        return false;
    watch->has_own_signal = true;
    note_signal(watch);
    advance(watch);
    return true;
}

bool slurm_watch_has_judged(struct slurm_watch *watch)
{
    if (!watch || watch->phase >= JUDGED)
        return true;
    const struct keeper *keeper = watch->keeper;
    bool is_quiet = !watch->signalled_ms && !watch->has_other_signal && !watch->is_near_limit;
    if (is_quiet && keeper->verdict && keeper->exit_code == 0) {
        watch->phase = JUDGED;
    } else if (watch->phase != JUDGING) {
        watch->phase = JUDGING;
        watch->must_ask = true;
        advance(watch);
    }
    return watch->phase == JUDGED;
}

/* ddlaunch stays until Slurm ends the batch script, which must not go on to its next command. The
 * first pause lets the verdict reach the log. */
bool slurm_watch_is_done(struct slurm_watch *watch)
{
    if (!watch || !watch->will_requeue || watch->phase == DONE)
        return true;
    int64_t waited_ms = clock_now_ms() - watch->keeper->finished_ms;
    if (watch->phase == JUDGED && waited_ms >= TICK_MS / 2)
        requeue(watch);
    return watch->phase == AWAITING_TEARDOWN && (watch->has_own_signal || waited_ms >= TEARDOWN_MS);
}

struct slurm_watch *slurm_watch_create(struct keeper *keeper)
{
    const struct launch *launch = keeper->launch;
    const struct slurm_job *job = &launch->slurm.job;
    if (!launch->slurm.id)
        return NULL;
    bool keeps_logs = job->is_batch && job->may_requeue && launch->slurm.is_first;
    struct slurm_watch *watch = xcalloc(1, sizeof *watch);
    *watch = (struct slurm_watch){
        .keeper = keeper,
        .launch = launch,
        .tick = timer_new(keeper->base, tick_cb, watch),
        .logs = slurm_logs_open(keeps_logs ? &job->logs : &(struct strv){0}, job->restarts > 0),
        .end_s = job->has_time_limit ? job->end_s : 0,
        .is_signalled = xcalloc(keeper->count, sizeof *watch->is_signalled),
        .started_ms = clock_now_ms(),
        .first_checkpoint = newest_checkpoint(launch->slurm.checkpoints),
    };
    timer_every(watch->tick, TICK_MS);
    if (job->restarts && launch->slurm.is_first)
        notices_say(keeper->notices, "run %d of Slurm job %s", job->restarts + 1, launch->slurm.id);
    return watch;
}

void slurm_watch_destroy(struct slurm_watch *watch)
{
    if (!watch)
        return;
    capture_cancel(watch->question);
    slurm_requeue_cancel(&watch->requeue);
    slurm_logs_close(watch->logs, watch->will_requeue || watch->fate == SLURM_EVICTED ||
                                      watch->fate == SLURM_REQUEUED ||
                                      watch->fate == SLURM_NODE_FAILED);
    timer_free(watch->tick);
    free(watch->is_signalled);
    free(watch);
}
