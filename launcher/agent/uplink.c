#include "launcher/agent/uplink.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "rendezvous/timer.h"

enum { TICK_MS = 100, QUIET_MS = 1500, REDIAL_MS = 400, DIAL_DEADLINE_MS = 4000 };
/* A dial may arrive just before the coordinator has heard of its role. So the first failures are
 * retried after pauses that double from this, and only later ones wait for the tick. */
enum { FIRST_RETRY_MS = 2 };

struct candidate {
    struct link *link;
    int64_t dialled_ms;
};

struct uplink {
    struct event_base *base;
    struct uplink_target target;
    struct timer *tick, *retry;
    int retry_ms;
    struct link *link;
    struct link
        *previous; /* open until its successor has joined, or it would look like our death */
    struct candidate *candidates;
    size_t candidate_count;
    struct lease lease;
    int64_t heard_ms, dialled_ms, pinged_ms;
    int dial_failure;
    bool is_abandoned;
    const struct uplink_handlers *handlers;
    void *context;
};

static void drop_candidate(struct uplink *uplink, size_t at)
{
    link_close(uplink->candidates[at].link);
    uplink->candidates[at] = uplink->candidates[--uplink->candidate_count];
}

static void drop_candidates_before(struct uplink *uplink, int64_t time_ms)
{
    for (size_t i = uplink->candidate_count; i-- > 0;)
        if (uplink->candidates[i].dialled_ms < time_ms)
            drop_candidate(uplink, i);
}

static void drop(struct link **link)
{
    link_close(*link);
    *link = NULL;
}

static void ready_cb(void *context, struct link *link)
{
    struct uplink *uplink = context;
    for (size_t i = 0; i < uplink->candidate_count; i++)
        if (uplink->candidates[i].link == link)
            uplink->candidates[i].link = NULL;
    drop_candidates_before(uplink, INT64_MAX);
    drop(&uplink->previous);
    uplink->previous = uplink->link;
    uplink->link = link;
    uplink->heard_ms = uplink->pinged_ms = clock_now_ms();
    uplink->handlers->connected(uplink->context);
}

static void message_cb(void *context, struct link *link, const struct control *message)
{
    struct uplink *uplink = context;
    /* A process that was stopped for long must not take old answers for a new lease. */
    if (link != uplink->link || (uplink_has_expired(uplink) && message->type != CONTROL_END))
        return;
    drop(&uplink->previous);
    drop_candidates_before(uplink, INT64_MAX);
    uplink->heard_ms = clock_now_ms();
    if (message->type == CONTROL_PONG && message->sent_ms <= uplink->heard_ms)
        lease_renew(&uplink->lease, message->sent_ms);
    uplink->handlers->message(uplink->context, message);
}

static void note_dial_failure(struct uplink *uplink, int cause)
{
    /* An answer from the wrong party says more than another address's silence. */
    if (uplink->dial_failure != EACCES && uplink->dial_failure != EPROTO)
        uplink->dial_failure = cause ? cause : ECONNRESET;
}

static void failed_cb(void *context, struct link *link, int cause)
{
    struct uplink *uplink = context;
    if (link == uplink->link) {
        drop(&uplink->link);
        if (link_was_closed_by_peer(cause) && !uplink->lease.closed_ms)
            uplink->lease.closed_ms = clock_now_ms();
        return;
    }
    if (link == uplink->previous) {
        drop(&uplink->previous);
        return;
    }
    note_dial_failure(uplink, cause);
    for (size_t i = uplink->candidate_count; i-- > 0;)
        if (uplink->candidates[i].link == link)
            drop_candidate(uplink, i);
    bool may_be_early = link_was_closed_by_peer(cause) || !uplink->candidate_count;
    if (may_be_early && !uplink->link && uplink->retry_ms < TICK_MS &&
        !timer_is_set(uplink->retry)) {
        timer_once(uplink->retry, uplink->retry_ms);
        uplink->retry_ms *= 2;
    }
}

static void dial(struct uplink *uplink)
{
    static const struct link_handlers handlers = {ready_cb, message_cb, failed_cb};
    const struct uplink_target *target = &uplink->target;
    uplink->dialled_ms = clock_now_ms();
    uplink->candidates =
        xreallocarray(uplink->candidates, uplink->candidate_count + (size_t)target->address_count,
                      sizeof *uplink->candidates);
    for (int i = 0; i < target->address_count; i++) {
        int fd = socket_connect(target->addresses[i], target->port);
        if (fd < 0)
            note_dial_failure(uplink, errno);
        else
            uplink->candidates[uplink->candidate_count++] = (struct candidate){
                link_open(uplink->base, fd, true, &target->secret, &handlers, uplink),
                uplink->dialled_ms};
    }
}

static void retry_cb(void *context)
{
    struct uplink *uplink = context;
    if (!uplink->is_abandoned && !uplink->link)
        dial(uplink);
}

static void tick_cb(void *context)
{
    struct uplink *uplink = context;
    int64_t now_ms = clock_now_ms();
    if (uplink->link && now_ms - uplink->pinged_ms >= PING_MS - TICK_MS / 2) {
        uplink->pinged_ms = now_ms;
        link_send(uplink->link, &(struct control){.type = CONTROL_PING, .sent_ms = now_ms});
    }
    drop_candidates_before(uplink, now_ms - DIAL_DEADLINE_MS);
    bool is_quiet = !uplink->target.is_own && now_ms - uplink->heard_ms >= QUIET_MS;
    if (!uplink->is_abandoned && (!uplink->link || is_quiet) &&
        (!uplink->candidate_count || now_ms - uplink->dialled_ms >= REDIAL_MS))
        dial(uplink);
    uplink->handlers->tick(uplink->context);
}

struct uplink *uplink_create(struct event_base *base, const struct uplink_target *target,
                             const struct uplink_handlers *handlers, void *context)
{
    size_t count = (size_t)target->address_count;
    struct address *addresses = xcalloc(count, sizeof *addresses);
    memcpy(addresses, target->addresses, count * sizeof *addresses);
    struct uplink *uplink = xcalloc(1, sizeof *uplink);
    *uplink = (struct uplink){.base = base,
                              .target = *target,
                              .tick = timer_new(base, tick_cb, uplink),
                              .retry = timer_new(base, retry_cb, uplink),
                              .retry_ms = FIRST_RETRY_MS,
                              .heard_ms = clock_now_ms(),
                              .dial_failure = count ? ETIMEDOUT : EADDRNOTAVAIL,
                              .handlers = handlers,
                              .context = context};
    uplink->target.addresses = addresses;
    timer_every(uplink->tick, TICK_MS);
    dial(uplink);
    return uplink;
}

void uplink_abandon(struct uplink *uplink)
{
    uplink->is_abandoned = true;
    drop_candidates_before(uplink, INT64_MAX);
    drop(&uplink->link);
    drop(&uplink->previous);
}

void uplink_destroy(struct uplink *uplink)
{
    if (!uplink)
        return;
    uplink_abandon(uplink);
    timer_free(uplink->tick);
    timer_free(uplink->retry);
    free(uplink->candidates);
    free((void *)uplink->target.addresses);
    free(uplink);
}

void uplink_send(struct uplink *uplink, const struct control *message)
{
    if (uplink && uplink->link)
        link_send(uplink->link, message);
}

const struct lease *uplink_lease(const struct uplink *uplink)
{
    return &uplink->lease;
}

bool uplink_has_expired(const struct uplink *uplink)
{
    return !uplink->target.is_own &&
           lease_has_expired(&uplink->lease, clock_now_ms(), uplink->target.node_timeout_ms);
}

int64_t uplink_silence_ms(const struct uplink *uplink)
{
    return clock_now_ms() - uplink->heard_ms;
}

int uplink_dial_failure(const struct uplink *uplink)
{
    return uplink->dial_failure;
}
