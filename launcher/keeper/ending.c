#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/keeper/slurm_watch.h"

enum {
    STRAGGLER_MS = 2000, /* for a host that is out of touch, after the last news from any */
    FORCED_MS = 2000,
    CLOSING_MS = 2000,
    REPEAT_MS = 200, /* the same signal again so soon came by a second route, such as a group's */
};

void ending_doom(struct keeper *keeper)
{
    keeper->doomed_ms = clock_now_ms();
}

void ending_verdict(struct keeper *keeper, int exit_code, const char *text)
{
    ending_doom(keeper);
    if (keeper->verdict)
        return;
    keeper->verdict = xstrdup(text);
    keeper->exit_code = exit_code;
}

void ending_stop(struct keeper *keeper, int signal, int exit_code, const char *text)
{
    if (!keeper->stop.text) {
        keeper->stop = (struct channel_message){
            .type = CHANNEL_STOP, .code = exit_code, .text = xstrdup(text)};
        keeper->stopped_ms = clock_now_ms();
    }
    keeper->stop.number = signal;
    if (signal == SIGKILL && !keeper->forced_ms)
        keeper->forced_ms = clock_now_ms();
    ending_doom(keeper);
    for (struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++) {
        if (site->state == SITE_DONE ? !site->wire : site->state == SITE_PREPARING && !site->wire)
            site_abandon(site);
        site_send(site, &keeper->stop);
    }
}

/* During the pull after a job's own end, there has been no signal that this one could repeat. */
static bool is_repeat(const struct keeper *keeper, int number)
{
    return clock_now_ms() - keeper->stopped_ms < REPEAT_MS &&
           (!keeper->results || keeper->stop.code == 128 + number);
}

void ending_signal(struct keeper *keeper, int number)
{
    const char *name = sigabbrev_np(number);
    if (number == SIGUSR1 || number == SIGUSR2) {
        for (size_t i = 0; i < keeper->count; i++)
            site_send(&keeper->sites[i],
                      &(struct channel_message){.type = CHANNEL_SIGNAL, .number = number});
    } else if (!keeper->stop.text && name) {
        char *text = xasprintf("stopped by SIG%s", name);
        if (number == SIGINT && keeper->rank0)
            notices_say(keeper->notices, "stopping; Ctrl-C again does not wait for the ranks");
        ending_stop(keeper,
                    keeper->launch->acts_as_torchrun && number != SIGPIPE ? number : SIGTERM,
                    128 + number, text);
        free(text);
    } else if ((number == SIGINT || number == SIGQUIT) && !is_repeat(keeper, number)) {
        ending_stop(keeper, SIGKILL, 0, "");
    }
}

/* Fills `unreached` with the hosts that we would give up on. */
static bool is_over(struct keeper *keeper, struct folded *unreached)
{
    int64_t now_ms = clock_now_ms();
    bool is_forced = keeper->forced_ms && now_ms - keeper->forced_ms >= FORCED_MS;
    size_t silent = 0;
    for (const struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++) {
        if (site->state == SITE_DONE)
            continue;
        if (!is_forced && (site_is_in_touch(site) || !site->setting->starter))
            return false;
        silent++;
    }
    if (silent && !is_forced && now_ms - keeper->doomed_ms < STRAGGLER_MS)
        return false;
    /* One agent that heard us has told the coordinator. If none did, the job is running on. */
    keeper->may_run_on = silent && !keeper->verdict && keeper->launch->job.outlives_channel &&
                         keeper->stop.code > 128 &&
                         (keeper->is_dialled || keeper->launch->adopted_from);
    if (keeper->may_run_on && !is_forced) {
        if (!keeper->said_unreachable)
            notices_say(keeper->notices, "no host can be reached to stop the job; still trying");
        keeper->said_unreachable = true;
        return false;
    }
    for (const struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++)
        if (site->state == SITE_READY)
            folded_add(unreached, site->host->name,
                       keeper->may_run_on
                           ? "out of reach, and may still be running the job"
                           : "out of reach, so the end of its output may be missing here");
    return true;
}

static void say_verdict(struct keeper *keeper)
{
    if (keeper->may_run_on) { /* with no end on record, a later stop tries again */
        notices_say(keeper->notices, "the job was not stopped; try `ddlaunch stop %s` later",
                    keeper->launch->name);
        keeper->exit_code = EXIT_OWN_FAILURE;
        return;
    }
    char *failures = folded_take(&keeper->failures);
    if (keeper->stop.text)
        ending_verdict(keeper, keeper->stop.code, keeper->stop.text);
    /* With no word from the coordinator, its own loss is the cause. */
    if (!keeper->verdict && keeper->policy.has_one_launcher && keeper->count > 1) {
        char *text = xasprintf("%s\nfirst cause: %s, which coordinated the job, was lost", failures,
                               keeper->coordinator.host);
        ending_verdict(keeper, EXIT_OWN_FAILURE, text);
        free(text);
    }
    ending_verdict(keeper, EXIT_OWN_FAILURE, failures);
    free(failures);
    notices_flush(keeper->notices);
    summary_finish(keeper);
    notices_say(keeper->notices, "%s", keeper->verdict);
    record_event(
        keeper->record, "end",
        json_pack("{si so}", "status", keeper->exit_code, "text", json_text(keeper->verdict)));
}

static void finish(struct keeper *keeper, struct folded *unreached)
{
    for (struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++) {
        console_close_host(keeper->console, site->position);
        if (site->state != SITE_DONE || !site->wire)
            site_abandon(site);
        if (keeper->plans[site->position])
            viewers_send(keeper->viewers, VIEW_STDOUT, keeper->plans[site->position],
                         strlen(keeper->plans[site->position]));
    }
    char *text = folded_take(unreached);
    notices_say(keeper->notices, "%s", text);
    free(text);
    keeper->is_over = true;
    results_start(keeper);
}

/* Sessions stay until their agents have had the last acknowledgement and gone. The user need not
 * wait for that on other machines. */
static void close_down(struct keeper *keeper)
{
    bool has_sessions = false;
    for (size_t i = 0; i < keeper->count; i++)
        has_sessions |= site_has_session(&keeper->sites[i]);
    has_sessions &= clock_now_ms() - keeper->finished_ms < CLOSING_MS;
    if (!keeper->told_viewers && (!has_sessions || keeper->launch->spawner == SPAWNER_SSH)) {
        keeper->told_viewers = true;
        viewers_finish(keeper->viewers, keeper->exit_code);
    }
    if (!has_sessions && viewers_are_flushed(keeper->viewers))
        event_base_loopbreak(keeper->base);
}

void ending_check(struct keeper *keeper)
{
    struct folded unreached = {0};
    if (keeper->doomed_ms && !keeper->is_over && is_over(keeper, &unreached) &&
        slurm_watch_has_judged(keeper->slurm))
        finish(keeper, &unreached);
    free(folded_take(&unreached));
    if (keeper->is_over && !keeper->finished_ms && results_check(keeper)) {
        say_verdict(keeper);
        keeper->finished_ms = clock_now_ms();
    }
    if (keeper->finished_ms && slurm_watch_is_done(keeper->slurm))
        close_down(keeper);
}
