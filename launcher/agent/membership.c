#include "launcher/agent/membership.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launcher/agent/door.h"
#include "launcher/agent/guard.h"
#include "launcher/agent/probe.h"
#include "launcher/agent/service.h"
#include "launcher/agent/uplink.h"
#include "launcher/node/interfaces.h"

enum { DIAL_PATIENCE_MS = 5000, DIAL_PATIENCE_PER_NODE_MS = 20 };

struct membership {
    struct prepared *node;
    const struct job *job;
    struct event_base *base;
    struct door *door;
    struct service *service;
    struct uplink *uplink; /* NULL from losing the coordinator until the ranks are gone */
    struct probe *probe;

    struct arena dial_arena;
    struct dial dial;
    bool has_dial, is_joined, is_rejoining, said_waiting, said_silent, has_hung_up;
    int64_t seeking_since_ms;

    int round;
    struct arena round_arena, arena;
    struct buffer reports; /* of struct control */
    struct control announcement;
    bool has_announcement;

    const struct membership_handlers *handlers;
    void *context;
};

static void begin_round(struct membership *m, int round)
{
    m->round = round;
    probe_cancel(m->probe);
    m->probe = NULL;
    buffer_free(&m->reports);
    arena_free(&m->round_arena);
}

void membership_report(struct membership *m, const struct control *message)
{
    if (!m->is_joined)
        return;
    struct control copy = control_copy(message, &m->round_arena);
    copy.round = m->round;
    buffer_add(&m->reports, &copy, sizeof copy);
    uplink_send(m->uplink, &copy);
}

void membership_tell(struct membership *m, struct control message)
{
    message.round = m->round;
    if (membership_is_live(m))
        uplink_send(m->uplink, &message);
}

void membership_announce(struct membership *m, const struct control *message)
{
    m->announcement = control_copy(message, &m->arena);
    m->has_announcement = true;
    uplink_send(m->uplink, message);
}

static void tell_standing(struct membership *m, bool is_joined)
{
    session_send(m->node->session, (struct channel_message){.type = CHANNEL_MEMBERSHIP,
                                                            .number = is_joined,
                                                            .dial.succession = m->dial.succession});
}

static void PRINTF_LIKE(2, 3) fail(struct membership *m, const char *format, ...)
{
    struct buffer text = {0};
    va_list args;
    va_start(args, format);
    buffer_vprintf(&text, format, args);
    va_end(args);
    m->handlers->ended(m->context, CHANNEL_FAILED, EXIT_OWN_FAILURE, text.data);
    buffer_free(&text);
}

static void drop_uplink(struct membership *m)
{
    uplink_destroy(m->uplink);
    m->uplink = NULL;
    guard_set_deadline(0);
    m->is_joined = m->said_silent = false;
    begin_round(m, 0);
}

static void lose_coordinator(struct membership *m, bool is_gone, const char *how)
{
    const struct policy *policy = &m->job->policy;
    drop_uplink(m);
    /* With a command for each node there is no second coordinator, so one that is gone is final. */
    if (!policy_allows_restarts(policy) || (!policy->has_one_launcher && is_gone)) {
        fail(m, "lost %s, which coordinates the job: %s", m->dial.host, how);
        return;
    }
    session_say(m->node->session, CHANNEL_NODE_NOTICE, "lost %s, which coordinates the job: %s",
                m->dial.host, how);
    m->is_rejoining = true;
    m->seeking_since_ms = clock_now_ms();
    m->handlers->lost(m->context);
}

static void probed_cb(void *context, struct probe_target *failed, int count)
{
    struct membership *m = context;
    m->probe = NULL;
    membership_report(
        m, &(struct control){.type = CONTROL_PROBED, .targets = failed, .target_count = count});
}

static void take_order(struct membership *m, const struct control *order)
{
    bool is_new = order->round > m->round;
    if (is_new)
        begin_round(m, order->round);
    if (order->type == CONTROL_PROBE && is_new) {
        door_reset_store(m->door, order->addresses, order->address_count);
        m->probe = probe_start(m->base, order->targets, order->target_count, probed_cb, m);
    } else if (order->type == CONTROL_STOP && is_new) {
        membership_report(m, &(struct control){.type = CONTROL_IDLE}); /* START never came */
    } else if (order->type == CONTROL_START ? is_new : order->type == CONTROL_STOP) {
        m->handlers->order(m->context, order);
    }
}

/* If this process freezes, as on a log disk that hangs, the others give it up and go on. */
static void arm_guard(const struct membership *m)
{
    const struct policy *policy = &m->job->policy;
    int64_t from_ms = m->service ? clock_now_ms() : uplink_lease(m->uplink)->answered_ms;
    if (policy->roster != 1 && policy_allows_restarts(policy))
        guard_set_deadline(from_ms + policy->node_timeout_ms + GUARD_SLACK_MS);
}

static void message_cb(void *context, const struct control *message)
{
    struct membership *m = context;
    if (message->type == CONTROL_PONG)
        arm_guard(m);
    if (message->type == CONTROL_PONG && !m->is_joined) {
        m->is_joined = true;
        tell_standing(m, true);
    } else if (message->type == CONTROL_END) {
        m->handlers->ended(m->context, CHANNEL_ENDED, message->code, message->text);
    } else if (message->type == CONTROL_NOTICE) {
        session_say(m->node->session, CHANNEL_NOTICE, "%s", message->text);
    } else if (message->type == CONTROL_WARNING) {
        m->handlers->order(m->context, message);
    } else if (message->type == CONTROL_DISMISS && m->is_joined) {
        lose_coordinator(m, false, "it has given this node up");
    } else if (message->type == CONTROL_DISMISS) {
        /* It may have admitted this token and given it up without our hearing of either. */
        randombytes_buf(&m->node->info.token, sizeof m->node->info.token);
    } else if (m->is_joined && message->round >= m->round) {
        take_order(m, message);
    }
}

static void connected_cb(void *context)
{
    struct membership *m = context;
    uplink_send(
        m->uplink,
        &(struct control){.type = CONTROL_JOIN, .sent_ms = clock_now_ms(), .node = m->node->info});
    if (m->has_announcement)
        uplink_send(m->uplink, &m->announcement);
    const struct control *reports = (const void *)m->reports.data;
    for (size_t i = 0; i < m->reports.length / sizeof *reports; i++)
        uplink_send(m->uplink, &reports[i]);
}

static const char *describe_dial_failure(int cause)
{
    if (cause == EACCES)
        return "what answers there has another --rdzv-id or DDLAUNCH_SECRET";
    if (cause == EPROTO)
        return "what answers there is not this version of ddlaunch";
    return strerror(cause);
}

/* Where ddlaunch started the coordinator, it is up, and a failure to reach it is the network's. */
static void watch_seeking(struct membership *m)
{
    const struct policy *policy = &m->job->policy;
    int64_t waited_ms = clock_now_ms() - m->seeking_since_ms;
    int cause = uplink_dial_failure(m->uplink);
    if (waited_ms < DIAL_PATIENCE_MS + DIAL_PATIENCE_PER_NODE_MS * m->dial.roster &&
        waited_ms < policy->join_timeout_ms)
        return;
    bool is_hopeless = policy->has_one_launcher ? !m->is_rejoining : cause == EACCES;
    if (is_hopeless || waited_ms >= policy->join_timeout_ms) {
        fail(m, "cannot reach %s on TCP port %d: %s%s", m->dial.host, m->dial.port,
             describe_dial_failure(cause),
             policy->has_one_launcher ? ". Ranks connect to each other on any TCP port: check the "
                                        "firewall and the routes."
                                      : "");
    } else if (!m->said_waiting) {
        m->said_waiting = true;
        session_say(m->node->session, CHANNEL_NODE_NOTICE, "waiting for %s on port %d: %s",
                    m->dial.host, m->dial.port, describe_dial_failure(cause));
    }
}

static void tick_cb(void *context)
{
    struct membership *m = context;
    bool is_silent = !m->service && uplink_silence_ms(m->uplink) >= SILENT_MS;
    if (uplink_has_expired(m->uplink)) {
        bool is_gone = uplink_lease(m->uplink)->closed_ms != 0;
        lose_coordinator(m, is_gone,
                         is_gone ? "its agent is gone" : "silent for over --node-timeout");
    } else if (!m->is_joined) {
        watch_seeking(m);
    } else if (is_silent != m->said_silent) {
        m->said_silent = is_silent;
        if (is_silent)
            session_say(m->node->session, CHANNEL_NODE_NOTICE, "no word from %s for %d s",
                        m->dial.host, SILENT_MS / 1000);
    }
}

/* Each coordinator has its own, so that no agent takes one for another. */
static struct secret epoch_secret(const struct membership *m)
{
    struct secret secret;
    uint8_t epoch[4];
    for (size_t i = 0; i < sizeof epoch; i++)
        epoch[i] = (uint8_t)(m->dial.succession.epoch >> (8 * i));
    crypto_generichash(secret.bytes, sizeof secret.bytes, epoch, sizeof epoch, m->job->secret.bytes,
                       sizeof m->job->secret.bytes);
    return secret;
}

/* The coordinator's docker0 has the same address as ours, and that leads back here. */
static void seek(struct membership *m)
{
    static const struct uplink_handlers handlers = {connected_cb, message_cb, tick_cb};
    struct node_info *info = &m->node->info;
    struct address *addresses = xcalloc((size_t)m->dial.address_count + 1, sizeof *addresses);
    struct uplink_target target = {.addresses = addresses,
                                   .port = m->service ? info->port : m->dial.port,
                                   .secret = epoch_secret(m),
                                   .node_timeout_ms = m->job->policy.node_timeout_ms,
                                   .is_own = m->service != NULL};
    if (m->service || token_equal(m->dial.machine, info->machine))
        addresses[target.address_count++] = ADDRESS_LOOPBACK;
    else
        for (int i = 0; i < m->dial.address_count; i++)
            if (!m->job->policy.has_one_launcher || !interfaces_have(info, m->dial.addresses[i]))
                addresses[target.address_count++] = m->dial.addresses[i];
    randombytes_buf(&info->token, sizeof info->token);
    info->index = m->service && m->dial.index < 0 ? 0 : m->dial.index;
    m->said_waiting = false;
    m->uplink = uplink_create(m->base, &target, &handlers, m);
    free(addresses);
}

static struct address listening_address(const struct membership *m)
{
    return m->job->is_on_one_machine ? ADDRESS_LOOPBACK : ADDRESS_ANY;
}

static int take_role(struct membership *m)
{
    bool leaves_port_to_rank0 = m->job->rank0_hosts_store && m->dial.roster == 1;
    if (m->dial.port && !leaves_port_to_rank0 &&
        door_listen(m->door, listening_address(m), m->dial.port) < 0) {
        if (errno == EADDRINUSE && m->dial.role == DIAL_SELF_IF_FREE)
            return 0;
        fail(m, "cannot listen on port %d: %s", m->dial.port, strerror(errno));
        return -1;
    }
    if (m->dial.port && (leaves_port_to_rank0 || !m->job->rank0_hosts_store))
        m->node->info.store_port = m->dial.port;
    struct secret secret = epoch_secret(m);
    m->service = service_create(m->base, m->node->session, m->job, &m->dial, &secret);
    return 0;
}

void membership_rejoin(struct membership *m)
{
    if (m->uplink || m->has_hung_up || !m->has_dial)
        return;
    if (m->dial.role != DIAL_OTHER && !m->service && take_role(m) < 0)
        return;
    if (m->is_rejoining)
        tell_standing(m, false);
    seek(m);
}

void membership_dial(struct membership *m, const struct channel_message *message)
{
    if (m->has_dial && message->dial.succession.epoch <= m->dial.succession.epoch)
        return;
    arena_free(&m->dial_arena);
    m->dial = channel_copy(message, &m->dial_arena).dial;
    m->has_dial = true;
    m->is_rejoining = m->dial.is_late;
    m->seeking_since_ms = clock_now_ms();
    /* The old coordinator may count on us until our lease is over, so we join no other till then.
     */
    if (m->is_joined && !m->service) {
        uplink_abandon(m->uplink);
        m->is_joined = false;
    } else {
        drop_uplink(m);
        service_destroy(m->service);
        m->service = NULL;
    }
    m->handlers->lost(m->context);
}

static void link_cb(void *context, int fd, struct address peer)
{
    struct membership *m = context;
    if (m->service)
        service_adopt(m->service, fd, peer);
    else
        close(fd);
}

struct dial membership_whereabouts(const struct membership *m, struct arena *arena)
{
    const struct node_info *info = &m->node->info;
    struct dial dial = {.host = info->name, .machine = info->machine, .port = info->port};
    dial.addresses = arena_array(arena, (size_t)info->interface_count, sizeof *dial.addresses);
    for (int i = 0; i < info->interface_count; i++)
        if (!address_is_loopback(info->interfaces[i].address))
            dial.addresses[dial.address_count++] = info->interfaces[i].address;
    return dial;
}

void membership_grant_tie(struct membership *m, int request)
{
    if (m->service)
        service_grant_tie(m->service, request);
}

bool membership_is_live(const struct membership *m)
{
    return m && m->is_joined && !m->said_silent;
}

void membership_hang_up(struct membership *m)
{
    m->has_hung_up = true;
    drop_uplink(m);
}

bool membership_is_needed(const struct membership *m)
{
    return m && service_has_agents(m->service);
}

struct membership *membership_create(struct prepared *node,
                                     const struct membership_handlers *handlers, void *context,
                                     struct error *error)
{
    struct membership *m = xcalloc(1, sizeof *m);
    *m = (struct membership){.node = node,
                             .job = node->job,
                             .base = children_base(node->children),
                             .handlers = handlers,
                             .context = context};
    struct node_info *info = &node->info;
    m->door = door_create(m->base, node->session, &info->token, link_cb, m);
    info->port = door_listen(m->door, listening_address(m), 0);
    info->store_port =
        m->job->rank0_hosts_store ? socket_free_port(listening_address(m)) : info->port;
    if (info->port >= 0 && info->store_port >= 0)
        return m;
    error_write_errno(error, "cannot listen on a TCP port");
    membership_destroy(m);
    return NULL;
}

void membership_destroy(struct membership *m)
{
    if (!m)
        return;
    drop_uplink(m);
    service_destroy(m->service);
    door_destroy(m->door);
    arena_free(&m->dial_arena);
    arena_free(&m->arena);
    free(m);
}
