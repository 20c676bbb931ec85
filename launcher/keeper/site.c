#include "launcher/keeper/site.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/keeper/transfer.h"
#include "launcher/spawn/local.h"
#include "rendezvous/timer.h"
#include "rendezvous/wire.h"

enum {
    SSH_FAILED = 255,
    STALE_MS = 8000, /* of silence, after which a new connection is likelier to work than the old */
    FIRST_RETRY_MS = 250,
    LAST_RETRY_MS = 5000,
};

void site_send(struct site *site, const struct channel_message *message)
{
    if (!site->wire || (site->is_attaching && message->type != CHANNEL_ATTACH))
        return;
    struct buffer bytes = {0};
    channel_encode(message, &bytes);
    wire_send(site->wire, bytes.data, bytes.length);
    buffer_free(&bytes);
}

const char *site_workdir(const struct site *site)
{
    return site->host->workdir ? site->host->workdir : site->setting->launch->job.workdir;
}

/* Less those that --exclude takes out. */
static int count_allocated_gpus(const struct host *host)
{
    int count = host->allocated_gpus;
    for (const char *next = host->gpus; next && *next && count; next++)
        count -= *next == '^';
    return count;
}

static void send_job(struct site *site)
{
    const struct launch *launch = site->setting->launch;
    const struct host *host = site->host;
    struct channel_message message = {.type = CHANNEL_JOB, .job = launch->job};
    struct job *job = &message.job;
    job->host = host->name;
    job->is_spare = host->spare;
    job->gpus = host->gpus;
    job->allocated_gpus = count_allocated_gpus(host);
    job->iface = host->iface;
    job->workdir = site_workdir(site);
    if (!launch->slots_are_given && host->slots)
        job->slots = host->slots;
    job->given_env = (struct strv){0};
    strv_add_all(&job->given_env, launch->job.given_env.items);
    for (size_t i = 0; i < host->env.count; i++)
        strv_putenv(&job->given_env, host->env.items[i]);
    site_send(site, &message);
    strv_free(&job->given_env);
}

static void drop_session(struct site *site)
{
    transfer_abandon(site->sync);
    site->sync = NULL;
    file_close(&site->to_agent);
    file_close(&site->from_agent);
    wire_close(site->wire);
    if (site->ssh)
        agent_start_cancel(site->ssh);
    if (site->local)
        local_start_cancel(site->local);
    free(site->ending);
    site->wire = NULL;
    site->ssh = NULL;
    site->local = NULL;
    site->ending = NULL;
    site->is_attaching = false;
}

void site_abandon(struct site *site)
{
    drop_session(site);
    timer_stop(site->timer);
    site->state = SITE_DONE;
}

static void die(struct site *site, const char *why)
{
    char *copy = xstrdup(why);
    site_abandon(site);
    site->setting->handlers->died(site->setting->context, site, copy);
    free(copy);
}

/* Only the node can say whether the agent lives, or has left its last messages in a file. */
static void session_over(struct site *site, int exit_code, const char *why)
{
    const struct site_setting *setting = site->setting;
    bool may_live = site->state == SITE_READY && *site->attach_name;
    if (may_live && exit_code != SSH_FAILED) {
        site->last_ending = arena_strdup(&site->arena, why);
    } else if (may_live && !site->is_away) {
        site->is_away = true;
        setting->handlers->notice(setting->context, site, "ssh lost the connection; reconnecting");
    } else if (may_live && (!site->last_refusal || strcmp(site->last_refusal, why) != 0)) {
        free(site->last_refusal);
        site->last_refusal = xstrdup(why);
        setting->handlers->notice(setting->context, site, why);
    }
    if (may_live) {
        drop_session(site);
        timer_once(site->timer, site->retry_ms);
        site->retry_ms = site->retry_ms ? 2 * site->retry_ms : FIRST_RETRY_MS;
        if (site->retry_ms > LAST_RETRY_MS)
            site->retry_ms = LAST_RETRY_MS;
    } else if (site->state != SITE_DONE) {
        die(site, why);
    } else {
        drop_session(site);
    }
    setting->handlers->closed(setting->context);
}

void site_acknowledge(struct site *site)
{
    if (site->acknowledged < site->received && !timer_is_set(site->ack_timer))
        timer_once(site->ack_timer, 0);
}

static void send_ack_cb(void *context)
{
    struct site *site = context;
    if (site->state == SITE_DONE || site->setting->handlers->has_room(site->setting->context))
        site->acknowledged = site->received;
    if (site->wire && !wire_backlog(site->wire))
        site_send(site,
                  &(struct channel_message){.type = CHANNEL_ACK, .sequence = site->acknowledged});
}

static void take_message(struct site *site, const struct channel_message *message)
{
    const struct site_setting *setting = site->setting;
    if (site->is_attaching) {
        if (site->is_away)
            setting->handlers->notice(setting->context, site, "connected again");
        site->is_attaching = site->is_away = false;
        site->last_ending = NULL;
        site->retry_ms = 0;
        setting->handlers->reattached(setting->context, site);
    }
    if (message->type == CHANNEL_VITALS)
        setting->handlers->message(setting->context, site, message);
    if (message->sequence <= site->received || site->state == SITE_DONE)
        return;
    site->received = message->sequence;
    site_acknowledge(site);
    if (message->type == CHANNEL_PREPARED && site->state == SITE_PREPARING) {
        struct channel_message prepared = channel_copy(message, &site->arena);
        site->whereabouts = prepared.dial;
        site->attach_name = prepared.text;
        site->state = SITE_READY;
    } else if (message->type == CHANNEL_FAILED || message->type == CHANNEL_ENDED) {
        site->state = SITE_DONE;
    }
    setting->handlers->message(setting->context, site, message);
}

static void frame_cb(void *context, const void *bytes, size_t length)
{
    struct site *site = context;
    struct arena arena = {0};
    struct channel_message message;
    site->heard_ms = clock_now_ms();
    if (!channel_decode(bytes, length, &arena, &message))
        session_over(site, SSH_FAILED, "the agent's messages were garbled on the way");
    else if (message.type == CHANNEL_NO_AGENT && site->state != SITE_DONE)
        die(site, site->last_ending ? site->last_ending : "the agent is gone");
    else
        take_message(site, &message);
    arena_free(&arena);
}

static void wire_closed_cb(void *context, int cause)
{
    (void)cause;
    struct site *site = context;
    wire_close(site->wire);
    site->wire = NULL;
    if (site->ending)
        session_over(site, site->ending_code, site->ending);
}

static void open_channel(struct site *site)
{
    static const struct wire_handlers handlers = {.frame = frame_cb, .closed = wire_closed_cb};
    site->wire = wire_open(children_base(site->setting->children), site->from_agent, site->to_agent,
                           CHANNEL_LIMIT_BYTES, &handlers, site);
    site->to_agent = site->from_agent = -1;
    site->heard_ms = clock_now_ms();
    site->is_attaching = site->state == SITE_READY;
    if (site->is_attaching)
        site_send(site,
                  &(struct channel_message){.type = CHANNEL_ATTACH, .text = site->attach_name});
    else
        send_job(site);
}

static int sync_body(void *context, struct stream *stream, struct buffer *report,
                     struct error *error)
{
    const struct site *site = context;
    struct snapshot snapshot = {site->setting->snapshot->files, TRANSFER_DATA_FD};
    return snapshot_send(&snapshot, stream, report, error) < 0 ? error_prefix(error, "--sync") : 0;
}

static void synced_cb(void *context, const char *report, const char *failure)
{
    struct site *site = context;
    site->sync = NULL;
    if (failure) {
        die(site, failure);
        return;
    }
    site->setting->handlers->notice(site->setting->context, site, report);
    open_channel(site);
}

static void ready_cb(void *context, int to_agent, int from_agent)
{
    struct site *site = context;
    const struct snapshot *snapshot = site->setting->snapshot;
    site->to_agent = to_agent;
    site->from_agent = from_agent;
    if (!snapshot || site->state == SITE_READY) {
        open_channel(site);
        return;
    }
    struct transfer_request request = {to_agent,     from_agent, CHANNEL_SYNC, site_workdir(site),
                                       snapshot->fd, sync_body,  synced_cb,    site};
    struct error error;
    if (!(site->sync = transfer_start(site->setting->children, &request, &error)))
        die(site, error.text);
}

static void ended_cb(void *context, int exit_code, const char *why)
{
    struct site *site = context;
    site->ssh = NULL;
    site->local = NULL;
    if (!site->wire) {
        session_over(site, exit_code, why);
        return;
    }
    site->ending = xstrdup(why);
    site->ending_code = exit_code;
}

static void warned_cb(void *context, const char *warning)
{
    struct site *site = context;
    site->setting->handlers->notice(site->setting->context, site, warning);
}

static void connect_cb(void *context)
{
    static const struct agent_start_handlers handlers = {ready_cb, ended_cb, warned_cb};
    struct site *site = context;
    const struct site_setting *setting = site->setting;
    struct error error;
    drop_session(site);
    if (setting->starter) {
        site->ssh = agent_start_ssh(setting->starter, site->host, &handlers, site);
        return;
    }
    char *argv[] = {(char *)setting->launch->agent_path, NULL};
    site->local = local_start(setting->children, argv, NULL, &handlers, site, &error);
    if (!site->local)
        die(site, error.text);
}

static void restart_cb(void *context)
{
    struct site *site = context;
    if (site->state == SITE_DONE) {
        arena_free(&site->arena);
        site->state = SITE_PREPARING;
        site->attach_name = "";
        site->last_ending = NULL;
        site->received = site->acknowledged = site->retry_ms = 0;
        site->is_away = false;
        site->epoch = -1;
    }
    connect_cb(site);
}

void site_start(struct site *site, int64_t delay_ms)
{
    if (delay_ms)
        timer_once(site->timer, delay_ms);
    else
        restart_cb(site);
}

void site_adopt(struct site *site, const char *attach_name)
{
    site->state = SITE_READY;
    site->attach_name = attach_name;
    connect_cb(site);
}

void site_beat(struct site *site)
{
    /* A local agent that is stopped or starved is still there, and there is no other way to it. */
    if (site->wire && site->setting->launch->spawner == SPAWNER_SSH &&
        clock_now_ms() - site->heard_ms >= STALE_MS &&
        (site->state != SITE_PREPARING ||
         clock_now_ms() - site->heard_ms >= site->setting->launch->job.policy.node_timeout_ms))
        session_over(site, SSH_FAILED, "the host stopped answering");
    else
        send_ack_cb(site);
}

bool site_is_in_touch(const struct site *site)
{
    return site->wire && !site->is_attaching && clock_now_ms() - site->heard_ms < SILENT_MS;
}

bool site_has_session(const struct site *site)
{
    return site->wire || site->ssh || site->local;
}

void site_init(struct site *site, const struct site_setting *setting, size_t position)
{
    struct event_base *base = children_base(setting->children);
    *site = (struct site){.setting = setting,
                          .host = &setting->launch->hosts.items[position],
                          .position = position,
                          .state = SITE_DONE,
                          .index = -1,
                          .to_agent = -1,
                          .from_agent = -1,
                          .timer = timer_new(base, restart_cb, site),
                          .ack_timer = timer_new(base, send_ack_cb, site)};
}

void site_free(struct site *site)
{
    drop_session(site);
    free(site->last_refusal);
    timer_free(site->timer);
    timer_free(site->ack_timer);
    arena_free(&site->arena);
}
