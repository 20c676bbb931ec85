#include "launcher/keeper/keeper.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launcher/core/dry_run.h"
#include "launcher/keeper/slurm_watch.h"
#include "rendezvous/timer.h"

enum { CHECK_MS = 100 };

/* Decisions are made from the loop, once for all the events of a turn. */
static void check_soon(void *context)
{
    struct keeper *keeper = context;
    timer_once(keeper->check, 0);
}

static void check_cb(void *context)
{
    struct keeper *keeper = context;
    crew_check(keeper);
    ending_check(keeper);
    timer_once(keeper->check, CHECK_MS);
}

static void beat_cb(void *context)
{
    struct keeper *keeper = context;
    for (size_t i = 0; i < keeper->count; i++)
        site_beat(&keeper->sites[i]);
}

/* ---- Agents ---- */

static bool is_current(const struct keeper *keeper, const struct site *site)
{
    return site->epoch == keeper->election.epoch || !keeper->election.epoch;
}

/* To a coordinator that was cut off, it was the others that failed. That is not the job's story. */
static void take_notice(struct keeper *keeper, const struct site *site, const char *text)
{
    if (site->has_coordinated && !is_current(keeper, site)) {
        notices_say(keeper->notices, "%s said this while it was out of reach:\n%s",
                    site->host->name, text);
        return;
    }
    summary_note(keeper, text);
    notices_say(keeper->notices, "%s", text);
}

/* A coordinator that was cut off and replaced has no say in how the job ends. */
static void take_outcome(struct keeper *keeper, struct site *site,
                         const struct channel_message *message)
{
    console_close_host(keeper->console, site->position);
    if (message->type == CHANNEL_ENDED && (is_current(keeper, site) || keeper->stop.text)) {
        ending_verdict(keeper, message->code, message->text);
        /* An agent that is cut off from the coordinator can hear of the end only from us. */
        if (!keeper->stop.text)
            ending_stop(keeper, SIGTERM, message->code, message->text);
    } else {
        crew_lost(keeper, site, message->text, !message->number);
    }
    if (keeper->doomed_ms)
        ending_doom(keeper);
}

static void take_news(struct keeper *keeper, struct site *site,
                      const struct channel_message *message)
{
    switch (message->type) {
    case CHANNEL_PREPARED:
        record_event(keeper->record, "agent",
                     json_pack("{ss ss? si so}", "host", site->host->name, "user", site->host->user,
                               "port", site->host->port, "agent", json_text(site->attach_name)));
        crew_prepared(keeper, site);
        break;
    case CHANNEL_MEMBERSHIP:
        crew_membership(keeper, site, message);
        break;
    case CHANNEL_TIE:
        crew_tie(keeper, site, message);
        break;
    case CHANNEL_STARTED:
        attempts_started(keeper, site, message);
        break;
    case CHANNEL_INPUT_TAKEN:
        attempts_ask_for_input(keeper);
        break;
    case CHANNEL_WARNING:
        summary_warn(keeper, message);
        break;
    case CHANNEL_NOTICE:
        take_notice(keeper, site, message->text);
        break;
    case CHANNEL_NODE_NOTICE:
        notices_say_of(keeper->notices, site->host->name, message->text);
        break;
    case CHANNEL_GPUS:
        record_event(
            keeper->record, "gpus",
            json_pack("{ss so}", "host", site->host->name, "text", json_text(message->text)));
        if (keeper->launch->job.is_dry_run)
            notices_say_of(keeper->notices, site->host->name, message->text);
        break;
    case CHANNEL_IMAGE:
        folded_add(&keeper->images, site->host->name, message->text);
        break;
    case CHANNEL_PLAN:
        free(keeper->plans[site->position]);
        keeper->plans[site->position] = xstrdup(message->text);
        text_blank_controls(keeper->plans[site->position], strlen(message->text), "\n\t");
        break;
    case CHANNEL_FAILED:
    case CHANNEL_ENDED:
        take_outcome(keeper, site, message);
        break;
    default:
        break;
    }
}

static void message_cb(void *context, struct site *site, const struct channel_message *message)
{
    struct keeper *keeper = context;
    slurm_watch_hear(keeper->slurm, site, message);
    if (message->type == CHANNEL_OUTPUT) {
        console_output(keeper->console, site->position, site->world_size, message);
        return;
    }
    if (message->type == CHANNEL_VITALS) {
        if (keeper->launch->adopted_from && !keeper->succession.attempts)
            keeper->succession.attempts = message->placement.attempt + 1;
        board_take(keeper->board, site->position, message);
        return;
    }
    take_news(keeper, site, message);
    check_soon(keeper);
}

static void reattached_cb(void *context, struct site *site)
{
    struct keeper *keeper = context;
    if (keeper->stop.text)
        site_send(site, &keeper->stop);
    else if (!keeper->launch->adopted_from)
        crew_reattached(keeper, site);
    if (site == keeper->rank0)
        attempts_ask_for_input(keeper);
}

static void died_cb(void *context, struct site *site, const char *why)
{
    take_outcome(context, site, &(struct channel_message){.type = CHANNEL_FAILED, .text = why});
    check_soon(context);
}

static void site_notice_cb(void *context, struct site *site, const char *text)
{
    struct keeper *keeper = context;
    notices_say_of(keeper->notices, site->host->name, text);
}

static bool has_room_cb(void *context)
{
    const struct keeper *keeper = context;
    return !viewers_are_behind(keeper->viewers);
}

/* ---- Viewers ---- */

static void viewer_signal_cb(void *context, int number)
{
    struct keeper *keeper = context;
    if (!slurm_watch_takes_signal(keeper->slurm, number))
        ending_signal(keeper, number);
    check_soon(context);
}

static void input_cb(void *context, struct blob bytes, bool was_typed)
{
    struct keeper *keeper = context;
    if (was_typed)
        console_forget_prompt(keeper->console);
    attempts_input(keeper, bytes);
}

static void owner_gone_cb(void *context, bool has_hung_up)
{
    struct keeper *keeper = context;
    if (keeper->finished_ms || keeper->launch->adopted_from)
        return;
    if (has_hung_up && keeper->launch->job.outlives_channel && keeper->record &&
        keeper->is_dialled) {
        notices_say(keeper->notices, "the terminal was closed; the job goes on");
        attempts_input(keeper, (struct blob){0});
    } else if (has_hung_up) {
        ending_signal(keeper, SIGHUP);
    } else if (!keeper->stop.text) {
        ending_stop(keeper, SIGTERM, 128 + SIGKILL, "stopped, since ddlaunch was killed");
    }
}

static void drained_cb(void *context)
{
    struct keeper *keeper = context;
    for (size_t i = 0; i < keeper->count; i++)
        site_acknowledge(&keeper->sites[i]);
    if (keeper->doomed_ms)
        check_soon(keeper);
}

static json_t *ranks_cb(void *context)
{
    const struct keeper *keeper = context;
    return board_ranks(keeper->board, keeper->succession.attempts - 1);
}

/* With no ddlaunch waiting, TERM is the workstation shutting down, which a job over ssh outlives.
 */
static void own_signal_cb(evutil_socket_t number, short what, void *context)
{
    (void)what;
    struct keeper *keeper = context;
    if (keeper->launch->job.outlives_channel && !keeper->doomed_ms &&
        (keeper->launch->adopted_from || !viewers_have_owner(keeper->viewers)))
        event_base_loopbreak(keeper->base);
    else
        viewer_signal_cb(keeper, number);
}

/* ---- Life ---- */

static void record_start(const struct keeper *keeper)
{
    const struct launch *launch = keeper->launch;
    struct buffer command = {0};
    char machine[256] = "";
    gethostname(machine, sizeof machine - 1);
    dry_run_add_command(&command, &launch->job.command);
    record_event(keeper->record, "start",
                 json_pack("{si ss so si so so}", "format", RECORD_FORMAT, "name", launch->name,
                           "machine", json_text(machine), "pid", getpid(), "command",
                           json_text(buffer_text(&command) + 1), "workdir",
                           json_text(launch->job.workdir)));
    buffer_free(&command);
}

static void take_snapshot(struct keeper *keeper)
{
    struct error error;
    struct strv missing = {0};
    keeper->setting.snapshot = &keeper->snapshot;
    if (snapshot_take(&keeper->snapshot, keeper->launch->sync_limit_bytes, &error) < 0) {
        ending_verdict(keeper, EXIT_OWN_FAILURE, error.text);
        return;
    }
    snapshot_find_missing(&keeper->snapshot, &keeper->launch->job.command, &missing);
    for (size_t i = 0; i < missing.count; i++)
        if (!strv_contains(&keeper->launch->pulled_paths, missing.items[i]))
            notices_say(keeper->notices,
                        "--sync does not send %s, which is empty, ignored by git or came by --pull",
                        missing.items[i]);
    strv_free(&missing);
}

static void start_agents(struct keeper *keeper)
{
    const struct launch *launch = keeper->launch;
    struct agent_starter_options options = {
        launch->agent_path, launch->terminal_fd, launch->ssh_window, launch->connect_timeout_ms,
        launch->spawner == SPAWNER_SRUN ? &launch->slurm.job : NULL};
    struct error error;
    for (size_t i = 0; i < keeper->count; i++)
        site_init(&keeper->sites[i], &keeper->setting, i);
    if (launch->spawner != SPAWNER_LOCAL && !(keeper->setting.starter = agent_starter_create(
                                                  keeper->setting.children, &options, &error)))
        ending_verdict(keeper, EXIT_OWN_FAILURE, error.text);
    for (size_t i = 0; i < keeper->count && !keeper->verdict; i++)
        if (launch->adopted_from)
            site_adopt(&keeper->sites[i], launch->adopted_agents[i]);
        else
            site_start(&keeper->sites[i], 0);
}

static void keeper_free(struct keeper *keeper)
{
    for (size_t i = 0; i < keeper->count; i++) {
        site_free(&keeper->sites[i]);
        free(keeper->plans[i]);
    }
    if (keeper->setting.starter)
        agent_starter_destroy(keeper->setting.starter);
    if (keeper->setting.snapshot)
        snapshot_free(&keeper->snapshot);
    crew_free(keeper);
    slurm_watch_destroy(keeper->slurm);
    free(folded_take(&keeper->images));
    board_destroy(keeper->board);
    console_destroy(keeper->console);
    notices_destroy(keeper->notices);
    viewers_destroy(keeper->viewers);
    children_destroy(keeper->setting.children);
    timer_free(keeper->check);
    free(keeper->sites);
    free(keeper->plans);
    free(keeper->verdict);
    free((char *)keeper->stop.text);
}

void keeper_run(const struct launch *launch, int viewer_fd, struct record *record,
                const char *record_failure)
{
    static const struct site_handlers site_handlers = {message_cb,     reattached_cb, died_cb,
                                                       site_notice_cb, has_room_cb,   check_soon};
    static const struct viewers_handlers viewers_handlers = {viewer_signal_cb, input_cb,
                                                             owner_gone_cb, drained_cb, ranks_cb};
    struct event_base *base = event_base_new();
    struct keeper keeper = {
        .launch = launch,
        .base = base,
        .record = record,
        .setting = {.launch = launch,
                    .children = children_create(base),
                    .handlers = &site_handlers,
                    .context = &keeper},
        .sites = xcalloc(launch->hosts.count, sizeof *keeper.sites),
        .plans = xcalloc(launch->hosts.count, sizeof *keeper.plans),
        .count = launch->hosts.count,
        .check = timer_new(base, check_cb, &keeper),
        .policy = launch->job.policy,
        .board = board_create(&launch->hosts),
        .started_ms = clock_now_ms(),
    };
    keeper.viewers = viewers_create(base, viewer_fd, record, &viewers_handlers, &keeper);
    keeper.notices = notices_create(base, keeper.viewers, record);
    keeper.console = console_create(base, launch, keeper.viewers);
    struct timer *beat = timer_new(base, beat_cb, &keeper);
    struct event *term = evsignal_new(base, SIGTERM, own_signal_cb, &keeper);
    event_add(term, NULL);
    signal(SIGUSR1, SIG_IGN); /* a scheduler sends these to every process, our viewer included */
    signal(SIGUSR2, SIG_IGN);
    timer_every(beat, CHANNEL_BEAT_MS);
    if (record_failure && launch->detaches)
        ending_verdict(&keeper, EXIT_OWN_FAILURE, record_failure); /* it could not be found again */
    if (launch->syncs)
        take_snapshot(&keeper);
    keeper.slurm = slurm_watch_create(&keeper);
    start_agents(&keeper);
    if (!launch->adopted_from)
        record_start(&keeper);
    check_soon(&keeper);
    event_base_dispatch(base);
    event_free(term);
    timer_free(beat);
    keeper_free(&keeper);
    event_base_free(base);
}
