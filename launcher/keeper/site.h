/* One host as the keeper sees it: an agent, and the channel to it, which is set up again whenever
 * ssh loses it. */
#pragma once

#include "launcher/core/election.h"
#include "launcher/keeper/launch.h"
#include "launcher/spawn/agent_start.h"
#include "launcher/sync/snapshot.h"

struct site;

struct site_handlers {
    /* Each numbered message, once and in order, and vitals. */
    void (*message)(void *context, struct site *site, const struct channel_message *message);
    /* The channel is back, to the same agent, which may have missed what was sent meanwhile. */
    void (*reattached)(void *context, struct site *site);
    /* The agent could not be started or has died, with no last message. The site is now done. */
    void (*died)(void *context, struct site *site, const char *why);
    void (*notice)(void *context, struct site *site, const char *text);
    /* Whether more output is welcome. If not, call site_acknowledge when it is. */
    bool (*has_room)(void *context);
    /* A session has closed. */
    void (*closed)(void *context);
};

struct site_setting {
    const struct launch *launch;
    struct children *children;
    struct agent_starter *starter;   /* NULL without ssh */
    const struct snapshot *snapshot; /* NULL without --sync */
    const struct site_handlers *handlers;
    void *context;
};

struct site {
    const struct site_setting *setting;
    const struct host *host;
    size_t position; /* among the launch's hosts */
    enum { SITE_PREPARING, SITE_READY, SITE_DONE } state;

    /* The keeper's own notes. */
    int index; /* in the roster, or -1 */
    int epoch; /* of the coordinator that it last joined, or -1 */
    enum standing standing;
    bool said_failure, has_coordinated;
    int world_size, attempt, first_rank; /* of its latest ranks */

    struct arena arena;
    struct dial whereabouts;
    const char *attach_name;
    char *last_refusal;      /* why reconnecting last failed, so that it is said once */
    const char *last_ending; /* of a session that ssh did not lose */

    struct agent_start *ssh;
    struct local_start *local;
    struct transfer *sync; /* which has the channel first */
    int to_agent, from_agent;
    struct wire *wire;
    struct timer *timer, *ack_timer;
    int64_t received, acknowledged;
    int64_t heard_ms, retry_ms;
    bool is_attaching, is_away;
    char *ending; /* how a session ended, until the last of its output has been read */
    int ending_code;
};

void site_init(struct site *site, const struct site_setting *setting, size_t position);
void site_free(struct site *site);

/* Starts a new agent, after a delay. */
void site_start(struct site *site, int64_t delay_ms);
/* Goes to an agent that another keeper started. */
void site_adopt(struct site *site, const char *attach_name);
/* Stops caring about the agent, and drops the session. */
void site_abandon(struct site *site);
/* Dropped if there is no channel now. */
void site_send(struct site *site, const struct channel_message *message);
void site_acknowledge(struct site *site);
/* Once a second: the heartbeat, and the watch for a channel that has gone quiet. */
void site_beat(struct site *site);

const char *site_workdir(const struct site *site);
bool site_is_in_touch(const struct site *site);
bool site_has_session(const struct site *site);
