#include "launcher/agent/service.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/clock.h"
#include "rendezvous/timer.h"

enum { TICK_MS = 100, JOIN_DEADLINE_MS = 10000, NEWCOMER_LIMIT = 2 * NODE_LIMIT };

struct peer {
    LIST_ENTRY(peer) entries; /* until it has joined */
    struct service *service;
    struct link *link;
    struct address address;
    int64_t arrived_ms;
    int node; /* -1 until it has joined */
};

struct service {
    struct event_base *base;
    struct session *session;
    struct secret secret;
    bool is_private;
    struct succession succession;
    struct coordinator *coordinator;
    struct timer *tick;
    LIST_HEAD(, peer) newcomers;
    int newcomer_count, agent_count;
    struct peer *agents[NODE_LIMIT];
};

static void leave_newcomers(struct peer *peer)
{
    LIST_REMOVE(peer, entries);
    peer->service->newcomer_count--;
}

static void peer_close(struct peer *peer)
{
    if (peer->node >= 0) {
        peer->service->agents[peer->node] = NULL;
        peer->service->agent_count--;
    } else {
        leave_newcomers(peer);
    }
    link_close(peer->link);
    free(peer);
}

static void send_cb(void *context, int node, const struct control *message)
{
    struct service *service = context;
    if (service->agents[node])
        link_send(service->agents[node]->link, message);
    /* A tick or a successor dismisses an agent, so none of its own link's handlers is running. */
    if (service->agents[node] && message->type == CONTROL_DISMISS)
        peer_close(service->agents[node]);
}

static void request_tie_cb(void *context, int request)
{
    const struct service *service = context;
    session_send(service->session,
                 (struct channel_message){.type = CHANNEL_TIE,
                                          .number = request,
                                          .dial.succession = service->succession});
}

static bool admit(struct peer *peer, const struct control *join)
{
    struct service *service = peer->service;
    struct control refusal = {
        .type = CONTROL_END,
        .code = EXIT_OWN_FAILURE,
        .text = "joining from a public address needs DDLAUNCH_SECRET set on every node"};
    int node = -1;
    if (join->type == CONTROL_JOIN && (service->is_private || address_is_private(peer->address)))
        node =
            coordinator_admit(service->coordinator, clock_now_ms(), join, peer->address, &refusal);
    if (node < 0) {
        link_send(peer->link, &refusal);
        peer_close(peer);
        return false;
    }
    if (service->agents[node])
        peer_close(service->agents[node]);
    leave_newcomers(peer);
    peer->node = node;
    service->agents[node] = peer;
    service->agent_count++;
    return true;
}

static void message_cb(void *context, struct link *link, const struct control *message)
{
    (void)link;
    struct peer *peer = context;
    if (peer->node >= 0 || admit(peer, message))
        coordinator_receive(peer->service->coordinator, clock_now_ms(), peer->node, message);
}

static void failed_cb(void *context, struct link *link, int cause)
{
    (void)link;
    struct peer *peer = context;
    if (peer->node >= 0 && link_was_closed_by_peer(cause))
        coordinator_link_closed(peer->service->coordinator, clock_now_ms(), peer->node);
    peer_close(peer);
}

static void drop_newcomers_before(struct service *service, int64_t time_ms)
{
    for (struct peer *peer = LIST_FIRST(&service->newcomers), *next; peer; peer = next) {
        next = LIST_NEXT(peer, entries);
        if (peer->arrived_ms < time_ms)
            peer_close(peer);
    }
}

static void tick_cb(void *context)
{
    struct service *service = context;
    drop_newcomers_before(service, clock_now_ms() - JOIN_DEADLINE_MS);
    coordinator_tick(service->coordinator, clock_now_ms());
}

void service_adopt(struct service *service, int fd, struct address address)
{
    static const struct link_handlers handlers = {.message = message_cb, .failed = failed_cb};
    if (service->newcomer_count >= NEWCOMER_LIMIT) {
        close(fd);
        return;
    }
    struct peer *peer = xcalloc(1, sizeof *peer);
    *peer = (struct peer){
        .service = service, .address = address, .arrived_ms = clock_now_ms(), .node = -1};
    peer->link = link_open(service->base, fd, false, &service->secret, &handlers, peer);
    LIST_INSERT_HEAD(&service->newcomers, peer, entries);
    service->newcomer_count++;
}

void service_grant_tie(struct service *service, int request)
{
    coordinator_grant_tie(service->coordinator, clock_now_ms(), request);
}

bool service_has_agents(const struct service *service)
{
    return service && service->agent_count > 0;
}

struct service *service_create(struct event_base *base, struct session *session,
                               const struct job *job, const struct dial *dial,
                               const struct secret *secret)
{
    static const struct coordinator_actions actions = {send_cb, request_tie_cb};
    struct service *service = xcalloc(1, sizeof *service);
    service->base = base;
    service->session = session;
    service->secret = *secret;
    service->is_private = job->is_private;
    service->succession = dial->succession;
    service->coordinator =
        coordinator_create(clock_now_ms(), &job->policy, dial->index < 0 ? 0 : dial->index,
                           dial->succession, &actions, service);
    service->tick = timer_new(base, tick_cb, service);
    timer_every(service->tick, TICK_MS);
    return service;
}

void service_destroy(struct service *service)
{
    if (!service)
        return;
    drop_newcomers_before(service, INT64_MAX);
    for (int node = 0; service->agent_count; node++)
        if (service->agents[node])
            peer_close(service->agents[node]);
    coordinator_destroy(service->coordinator);
    timer_free(service->tick);
    free(service);
}
