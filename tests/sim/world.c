#include "tests/sim/world.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/unit/unit.h"

enum { QUIET_MS = 1500, FIRST_DIAL_MS = 5000 };

struct packet {
    struct packet *next;
    int64_t due_ms;
    bool is_hangup;
    struct control message;
    char text[512];
};

static int64_t roll(struct world *world, int64_t bound)
{
    return (int64_t)test_random(&world->seed, (uint64_t)bound);
}

/* ---- The network ---- */

static void push(struct world *world, struct pipe *pipe, const struct control *message)
{
    struct packet *packet = xcalloc(1, sizeof *packet);
    packet->due_ms = world->now_ms + roll(world, world->longest_delay_ms + 1);
    packet->is_hangup = !message;
    if (message) {
        packet->message = *message;
        snprintf(packet->text, sizeof packet->text, "%s", message->text ? message->text : "");
        packet->message.text = packet->text;
    }
    *(pipe->first ? &pipe->last->next : &pipe->first) = packet;
    pipe->last = packet;
    world->messages++;
}

static void empty(struct pipe *pipe)
{
    for (struct packet *packet; (packet = pipe->first); free(packet))
        pipe->first = packet->next;
}

static bool is_reachable(const struct sim_node *node, int other)
{
    return node->side == node->world->nodes[other].side;
}

/* The caller frees it. */
static struct packet *pop(struct sim_node *node, struct pipe *pipe)
{
    struct packet *packet = pipe->first;
    int64_t now_ms = node->world->now_ms;
    if (!packet || packet->due_ms > now_ms || node->stalled_till_ms > now_ms ||
        !is_reachable(node, node->link_leader))
        return NULL;
    pipe->first = packet->next;
    return packet;
}

static int index_of(const struct sim_node *node)
{
    return (int)(node - node->world->nodes);
}

static void tell_leader(struct sim_node *node, const struct control *message)
{
    if (node->has_link)
        push(node->world, &node->up, message);
}

static void hang_up(struct sim_node *node)
{
    if (is_reachable(node, node->link_leader) && node->stalled_till_ms <= node->world->now_ms)
        tell_leader(node, NULL);
    else
        empty(&node->up);
    node->has_link = false;
    empty(&node->down);
}

/* ---- Ranks ---- */

static void report(struct sim_node *node, struct control message)
{
    message.round = node->round;
    if (!node->is_joined || node->report_count == COUNT_OF(node->reports))
        return;
    node->reports[node->report_count++] = message;
    tell_leader(node, &message);
}

static void plan_exit(struct sim_node *node, int64_t delay_ms, struct rank_exit exit)
{
    exit.last_words = exit.log_path = "";
    node->exit_ms = node->world->now_ms + delay_ms;
    node->exit = exit;
}

/* Some peers hang, and the rest fail in their turn. */
static void break_attempt(struct world *world, const struct sim_node *culprit)
{
    if (world->is_attempt_broken || world->is_work_done)
        return;
    world->is_attempt_broken = true;
    for (struct sim_node *peer = world->nodes; peer < world->nodes + world->count; peer++)
        if (peer != culprit && peer->attempt && !peer->exit_ms && roll(world, 2))
            plan_exit(peer, roll(world, 500), (struct rank_exit){.code = 1, .lost_a_peer = true});
}

static void end_rank(struct sim_node *node)
{
    if (!node->attempt)
        return;
    break_attempt(node->world, node);
    node->attempt = node->exit_ms = node->failing_since_ms = 0;
    node->world->live_ranks--;
}

static void start_rank(struct sim_node *node, const struct placement *placement)
{
    struct world *world = node->world;
    int64_t attempt = ((int64_t)node->epoch << 32) + node->round;
    if (world->live_ranks && attempt != world->live_attempt)
        world->violation = "two attempts are running";
    if (attempt < world->live_attempt)
        world->violation = "an old attempt has started after a newer one";
    if (attempt > world->live_attempt) {
        world->starts++;
        world->is_attempt_broken = world->is_work_done = false;
        world->worked_ms = 0;
    }
    world->live_attempt = node->attempt = attempt;
    world->live_ranks++;
    node->world_size = placement->world_size;
    if (placement->node_rank == 0)
        world->succession.first_node = index_of(node);
    world->succession.attempts = placement->attempt + 1;
    world->succession.restarts_used = placement->restarts_used;
    if (placement->restarts_used > world->policy.max_restarts)
        world->violation = "more restarts than were allowed";
}

static void stop_rank(struct sim_node *node, int signal)
{
    int64_t delay_ms = signal == SIGKILL ? 0 : roll(node->world, 8) ? roll(node->world, 300) : 5000;
    if (node->attempt && (!node->exit.was_told_to_stop || !node->exit_ms || signal == SIGKILL))
        plan_exit(node, delay_ms, (struct rank_exit){.signal = signal, .was_told_to_stop = true});
}

static void run_rank(struct sim_node *node)
{
    if (!node->exit_ms || node->exit_ms > node->world->now_ms)
        return;
    node->exit.was_failing = node->failing_since_ms != 0;
    node->exit.failing_for_ms = node->world->now_ms - node->failing_since_ms;
    end_rank(node);
    report(node, (struct control){.type = CONTROL_RANK_EXIT, .exit = node->exit});
    report(node, (struct control){.type = CONTROL_IDLE});
}

static void do_work(struct world *world)
{
    const struct sim_node *some = NULL;
    for (const struct sim_node *node = world->nodes; node < world->nodes + world->count; node++) {
        if (node->attempt && (node->exit_ms || (some && some->side != node->side)))
            return;
        some = node->attempt ? node : some;
    }
    if (!some || world->live_ranks < some->world_size ||
        (world->worked_ms += STEP_MS) < world->work_ms)
        return;
    world->is_work_done = true;
    for (struct sim_node *node = world->nodes; node < world->nodes + world->count; node++)
        if (node->attempt)
            plan_exit(node, roll(world, 300), (struct rank_exit){0});
}

void world_crash_rank(struct world *world, int index)
{
    struct sim_node *node = &world->nodes[index];
    if (!node->attempt || node->exit_ms)
        return;
    node->failing_since_ms = world->now_ms;
    plan_exit(node, roll(world, 2000), (struct rank_exit){.code = 7});
    break_attempt(world, node);
}

/* ---- Coordinators ---- */

static bool is_linked_to(const struct sim_node *node, const struct sim_node *leader)
{
    return node->has_link && node->link_leader == index_of(leader) &&
           node->link_epoch == leader->epoch;
}

static void note_cause(struct world *world, const char *text)
{
    const char *cause = text ? strstr(text, "first cause: ") : NULL;
    if (cause && !*world->first_cause)
        snprintf(world->first_cause, sizeof world->first_cause, "%s", cause);
}

static void send_cb(void *context, int index, const struct control *message)
{
    struct sim_node *leader = context, *node = &leader->world->nodes[index];
    note_cause(leader->world, message->text);
    if (is_linked_to(node, leader) && node->is_admitted)
        push(node->world, &node->down, message);
}

static void request_tie_cb(void *context, int request)
{
    ((struct sim_node *)context)->tie_request = request;
}

static void abdicate(struct sim_node *leader)
{
    struct world *world = leader->world;
    if (!leader->coordinator)
        return;
    coordinator_destroy(leader->coordinator);
    leader->coordinator = NULL;
    for (struct sim_node *node = world->nodes; node < world->nodes + world->count; node++)
        if (is_linked_to(node, leader))
            push(world, &node->down, NULL);
}

static void deliver_up(struct sim_node *node, const struct packet *packet)
{
    struct world *world = node->world;
    struct sim_node *leader = &world->nodes[node->link_leader];
    struct control refusal;
    if (!leader->coordinator || leader->epoch != node->link_epoch)
        return;
    if (!packet->is_hangup && packet->message.type == CONTROL_JOIN) {
        node->is_admitted = coordinator_admit(leader->coordinator, world->now_ms, &packet->message,
                                              ADDRESS_LOOPBACK, &refusal) >= 0;
        if (!node->is_admitted && node->has_link) {
            push(world, &node->down, &refusal);
            push(world, &node->down, NULL);
        }
    }
    if (node->is_admitted && packet->is_hangup)
        coordinator_link_closed(leader->coordinator, world->now_ms, index_of(node));
    else if (node->is_admitted)
        coordinator_receive(leader->coordinator, world->now_ms, index_of(node), &packet->message);
}

/* ---- Agents ---- */

static void become_new_node(struct sim_node *node)
{
    end_rank(node);
    hang_up(node);
    node->is_joined = node->is_abandoning = false;
    node->lease = (struct lease){0};
    node->round = node->report_count = 0;
    node->standing = node->is_late ? STANDING_ORPHAN : STANDING_UNKNOWN;
    uint64_t random = test_random(&node->world->seed, UINT64_MAX);
    memcpy(node->token.bytes, &random, sizeof random);
}

void world_kill_agent(struct world *world, int index)
{
    struct sim_node *node = &world->nodes[index];
    if (!node->is_alive)
        return;
    become_new_node(node);
    abdicate(node);
    node->is_alive = false;
    node->revive_ms = world->now_ms + roll(world, 4000);
}

static void dial(struct sim_node *node)
{
    static struct interface loopback = {"lo", .prefix_bits = 104};
    struct world *world = node->world;
    const struct sim_node *leader = &world->nodes[node->leader];
    if (!is_reachable(node, node->leader) || !leader->coordinator || leader->epoch != node->epoch)
        return;
    loopback.address = ADDRESS_LOOPBACK;
    empty(&node->up);
    empty(&node->down);
    node->has_link = true;
    node->is_admitted = false;
    node->link_leader = node->leader;
    node->link_epoch = node->epoch;
    node->stalled_till_ms = 0;
    node->heard_ms = node->pinged_ms = world->now_ms;
    tell_leader(node,
                &(struct control){.type = CONTROL_JOIN,
                                  .sent_ms = world->now_ms,
                                  .node = {.token = node->token,
                                           .name = node->name,
                                           .index = index_of(node),
                                           .slots = 1,
                                           .min_nodes = world->policy.min_nodes,
                                           .max_nodes = world->policy.max_nodes,
                                           .is_spare = index_of(node) >= world->policy.max_nodes,
                                           .interfaces = &loopback,
                                           .interface_count = 1}});
    for (int i = 0; i < node->report_count; i++)
        tell_leader(node, &node->reports[i]);
}

static void lose_leader(struct sim_node *node)
{
    node->is_late = true;
    become_new_node(node);
    if (!policy_allows_restarts(&node->world->policy))
        node->is_alive = false;
}

static void obey(struct sim_node *node, const struct control *order)
{
    bool is_new = order->round > node->round;
    if (is_new) {
        node->round = order->round;
        node->report_count = 0;
    }
    if (order->type == CONTROL_PROBE && is_new)
        report(node, (struct control){.type = CONTROL_PROBED});
    else if (order->type == CONTROL_STOP && is_new)
        report(node, (struct control){.type = CONTROL_IDLE});
    else if (order->type == CONTROL_STOP)
        stop_rank(node, order->code);
    else if (order->type == CONTROL_START && is_new)
        start_rank(node, &order->placement);
}

static void finish(struct world *world, int exit_code)
{
    if (!world->has_ended && exit_code == 0 && !world->is_work_done)
        world->violation = "success, though the work was not done";
    if (!world->has_ended)
        world->exit_code = exit_code;
    world->has_ended = true;
}

static void deliver_down(struct sim_node *node, const struct packet *packet)
{
    const struct control *message = &packet->message;
    if (packet->is_hangup) {
        node->has_link = false;
        if (!node->lease.closed_ms)
            node->lease.closed_ms = node->world->now_ms;
        return;
    }
    node->heard_ms = node->world->now_ms;
    if (message->type == CONTROL_PONG) {
        lease_renew(&node->lease, message->sent_ms);
        node->is_joined = true;
        node->standing = STANDING_JOINED;
    } else if (message->type == CONTROL_END && node->epoch == node->world->election.epoch) {
        finish(node->world, message->code);
    } else if (message->type == CONTROL_DISMISS && node->is_joined) {
        lose_leader(node);
    } else if (message->type == CONTROL_DISMISS) {
        become_new_node(node);
    } else if (node->is_joined && message->round >= node->round) {
        obey(node, message);
    }
}

static void run_agent(struct sim_node *node)
{
    struct world *world = node->world;
    for (struct packet *packet; (packet = pop(node, &node->up)); free(packet))
        deliver_up(node, packet);
    if (!node->is_alive)
        return;
    if (!node->coordinator &&
        lease_has_expired(&node->lease, world->now_ms, world->policy.node_timeout_ms))
        lose_leader(node);
    if (!node->is_late && !node->is_joined && world->now_ms >= FIRST_DIAL_MS)
        lose_leader(node);
    for (struct packet *packet; node->has_link && (packet = pop(node, &node->down)); free(packet))
        deliver_down(node, packet);
    run_rank(node);
    if (world->now_ms - node->pinged_ms >= PING_MS) {
        node->pinged_ms = world->now_ms;
        tell_leader(node, &(struct control){.type = CONTROL_PING, .sent_ms = world->now_ms});
    }
    if (node->is_alive && !node->is_abandoning &&
        (!node->has_link || world->now_ms - node->heard_ms >= QUIET_MS))
        dial(node);
    if (node->coordinator)
        coordinator_tick(node->coordinator, world->now_ms);
}

/* ---- The keeper ---- */

static void tell_of_leader(struct sim_node *node)
{
    static const struct coordinator_actions actions = {send_cb, request_tie_cb};
    struct world *world = node->world;
    bool was_follower = node->is_joined && !node->coordinator;
    abdicate(node);
    node->epoch = world->election.epoch;
    node->leader = world->election.coordinator;
    node->is_late = world->now_ms > STEP_MS && policy_allows_restarts(&world->policy);
    node->tie_request = -1;
    struct lease lease = node->lease;
    become_new_node(node);
    if (was_follower) {
        node->lease = lease;
        node->is_abandoning = true;
        node->standing = STANDING_UNKNOWN;
    }
    if (node->leader == index_of(node) && world->leader_lives)
        node->coordinator = coordinator_create(world->now_ms, &world->policy, node->leader,
                                               world->succession, &actions, node);
    if (node->coordinator)
        node->is_abandoning = false;
}

static void visit(struct sim_node *node)
{
    struct world *world = node->world;
    if (!node->is_alive) {
        election_bury(&world->election, index_of(node));
        world->leader_lives &= index_of(node) != world->election.coordinator;
        node->is_alive = policy_allows_restarts(&world->policy) && world->now_ms >= node->revive_ms;
        node->epoch = -1;
    }
    if (node->is_alive && node->epoch < world->election.epoch)
        tell_of_leader(node);
    if (node->coordinator && node->tie_request >= 0) {
        int request = node->tie_request;
        node->tie_request = -1;
        if (election_request_tie(&world->election, node->epoch, request))
            coordinator_grant_tie(node->coordinator, world->now_ms, request);
    }
}

static void run_keeper(struct world *world)
{
    bool has_leader = false, has_living = false;
    for (struct sim_node *node = world->nodes; node < world->nodes + world->count; node++) {
        bool is_in_touch = world->keeper_side < 0 || world->keeper_side == node->side;
        if (is_in_touch)
            visit(node);
        election_set_standing(&world->election, index_of(node),
                              is_in_touch && node->is_alive ? node->standing : STANDING_UNKNOWN);
        has_leader |= is_in_touch && node->is_alive && node->standing == STANDING_JOINED;
        has_living |= node->is_alive;
    }
    if (has_leader || !world->election.orphans)
        world->leaderless_ms = world->now_ms;
    bool is_free = policy_is_flexible(&world->policy);
    if (!policy_allows_restarts(&world->policy)) {
        if (!has_living)
            finish(world, EXIT_OWN_FAILURE);
    } else if (election_run(&world->election, world->now_ms)) {
        if (!is_free && world->succession.restarts_used++ >= world->policy.max_restarts)
            finish(world, EXIT_OWN_FAILURE);
        world->succession.epoch = world->election.epoch;
        world->leader_lives = true;
    } else if (world->now_ms - world->leaderless_ms >= world->policy.join_timeout_ms) {
        finish(world, EXIT_OWN_FAILURE);
    }
}

void world_step(struct world *world)
{
    world->now_ms += STEP_MS;
    run_keeper(world);
    int first = (int)roll(world, world->count);
    for (int i = 0; i < world->count && !world->has_ended; i++)
        run_agent(&world->nodes[(first + i) % world->count]);
    if (!world->is_attempt_broken && !world->is_work_done)
        do_work(world);
}

void world_init(struct world *world, uint64_t seed, struct policy policy)
{
    *world = (struct world){.seed = seed,
                            .policy = policy,
                            .count = policy.roster,
                            .nodes = xcalloc((size_t)policy.roster, sizeof *world->nodes),
                            .keeper_side = -1,
                            .leader_lives = true};
    election_init(&world->election, world->count);
    for (int i = 0; i < world->count; i++) {
        world->nodes[i] = (struct sim_node){.world = world, .is_alive = true, .epoch = -1};
        snprintf(world->nodes[i].name, sizeof world->nodes[i].name, "n%dx", i);
    }
}

void world_free(struct world *world)
{
    for (struct sim_node *node = world->nodes; node < world->nodes + world->count; node++) {
        coordinator_destroy(node->coordinator);
        empty(&node->up);
        empty(&node->down);
    }
    election_free(&world->election);
    free(world->nodes);
}
