#include "launcher/core/coordinator.h"

#include <signal.h>
#include <stdlib.h>

#include "hostfiles/hostlist.h"
#include "launcher/core/history.h"
#include "launcher/core/network.h"
#include "launcher/core/quorum.h"
#include "launcher/core/watch.h"

enum {
    CULPRIT_WAIT_MS = 3000, /* after a follow-on error, for the rank that caused it */
    PROBE_RETRY_MS = 1000,
    WAITING_NOTICE_MS = 5000,
    FAILURES_TO_SET_ASIDE = 2,
    LOSSES_TO_BAR = 3,
    RANK0_WAIT_MS = 2000, /* for a new agent on its host, before rank 0 is moved */
};

struct coordinator {
    struct policy policy;
    const struct coordinator_actions *actions;
    void *context;
    int64_t now_ms;
    struct roster roster;
    struct quorum quorum;
    struct history history;
    struct watch watch;

    struct round *round; /* NULL while gathering nodes */
    int last_round_number;
    int64_t gathering_since_ms, last_join_ms, not_before_ms, started_ms;
    int64_t trouble_ms; /* when the cause of the last attempt's end began; 0 before any */
    int64_t stop_at_ms; /* 0 while nothing has failed */
    bool is_taking_over, probes_have_failed, said_waiting, explained_mixture;

    struct control end; /* its text is set once the outcome is known */
    bool has_ended;
    struct error refusal;
};

static void send_to(void *context, int node, const struct control *message)
{
    struct coordinator *c = context;
    if (c->roster.nodes[node]->state == NODE_JOINED)
        c->actions->send(c->context, node, message);
}

static void broadcast(struct coordinator *c, const struct control *message)
{
    for (int node = 0; node < c->roster.count; node++)
        send_to(c, node, message);
}

static void tell_users(struct coordinator *c, const struct control *message)
{
    if (c->policy.has_one_launcher)
        send_to(c, c->roster.own, message);
    else
        broadcast(c, message);
}

static void warn_cb(void *context, const struct warning *warning, const char *text)
{
    struct coordinator *c = context;
    tell_users(c, &(struct control){.type = warning ? CONTROL_WARNING : CONTROL_NOTICE,
                                    .round = c->round->placement.attempt,
                                    .warning = warning ? *warning : (struct warning){0},
                                    .text = text});
}

static void PRINTF_LIKE(2, 3) notice(struct coordinator *c, const char *format, ...)
{
    struct buffer text = {0};
    va_list args;
    va_start(args, format);
    buffer_vprintf(&text, format, args);
    va_end(args);
    tell_users(c, &(struct control){.type = CONTROL_NOTICE, .text = text.data});
    buffer_free(&text);
}

/* The first outcome stands. The job ends once no rank is left. */
static void PRINTF_LIKE(3, 4) decide_end(struct coordinator *c, int code, const char *format, ...)
{
    if (c->end.text)
        return;
    struct buffer text = {0};
    va_list args;
    va_start(args, format);
    buffer_vprintf(&text, format, args);
    va_end(args);
    c->end = (struct control){.type = CONTROL_END, .code = code, .text = buffer_take(&text)};
}

static void end_round(struct coordinator *c)
{
    c->last_round_number = c->round->number;
    watch_end_attempt(&c->watch);
    round_destroy(c->round);
    c->round = NULL;
    c->stop_at_ms = 0;
}

static bool has_majority(const struct coordinator *c)
{
    return quorum_is_held(&c->quorum);
}

static void count_votes(struct coordinator *c)
{
    /* The first agents to join a new job are no tie: the rest are on their way. */
    bool is_under_way = c->history.attempts > 0 || !c->roster.absent || c->is_taking_over;
    int request = quorum_count(&c->quorum, c->now_ms, is_under_way);
    if (request >= 0)
        c->actions->request_tie(c->context, request);
}

static void answer_ping(struct coordinator *c, int number, int64_t sent_ms)
{
    count_votes(c);
    if (c->round)
        sent_ms = quorum_limit_lease(&c->quorum, c->now_ms, sent_ms);
    send_to(c, number, &(struct control){.type = CONTROL_PONG, .sent_ms = sent_ms});
}

/* ---- Gathering ---- */

static char *fold_missing(const struct coordinator *c)
{
    struct strv names = {0};
    for (int i = 0; i < c->roster.count; i++)
        if (c->roster.nodes[i]->state == NODE_LOST)
            strv_add(&names, c->roster.nodes[i]->info.name);
    char *folded = hostlist_fold(&names);
    char *text = xasprintf("%d of %d nodes%s%s%s%s", c->roster.usable, c->policy.min_nodes,
                           has_majority(c) ? "" : ", and no majority of the job's agents",
                           *folded ? " (lost: " : "", folded, *folded ? ")" : "");
    free(folded);
    strv_free(&names);
    return text;
}

static void wait_for_nodes(struct coordinator *c)
{
    int64_t waited_ms = c->now_ms - c->gathering_since_ms;
    bool is_over = waited_ms >= c->policy.join_timeout_ms;
    if (!is_over && (c->said_waiting || waited_ms < WAITING_NOTICE_MS))
        return;
    char *present = fold_missing(c);
    if (is_over)
        decide_end(c, EXIT_OWN_FAILURE, "gave up after %g s with %s",
                   (double)c->policy.join_timeout_ms / 1000, present);
    else
        notice(c, "waiting up to %g s for more nodes: the job has %s",
               (double)c->policy.join_timeout_ms / 1000, present);
    c->said_waiting = true;
    free(present);
}

/* Whether to start without nodes that may yet come. */
static bool has_waited_enough(const struct coordinator *c)
{
    if (c->policy.has_one_launcher && c->roster.first >= 0 &&
        c->roster.nodes[c->roster.first]->state != NODE_JOINED &&
        c->now_ms - c->gathering_since_ms < RANK0_WAIT_MS)
        return false;
    if (c->policy.roster && !c->roster.absent)
        return true;
    if (!c->policy.roster && c->roster.usable >= c->policy.max_nodes)
        return true;
    return c->history.attempts > 0 || c->now_ms - c->last_join_ms >= c->policy.last_call_ms;
}

/* A network that worked for an earlier attempt may be in a blip, and gets a second try. */
static void network_failed(struct coordinator *c, const struct error *error)
{
    int suspect = c->round->members[network_suspect(c->round->network)].node;
    end_round(c);
    c->not_before_ms = c->now_ms + PROBE_RETRY_MS;
    bool is_certain = !c->history.attempts || c->probes_have_failed;
    c->probes_have_failed = true;
    if (is_certain && c->roster.usable > c->policy.min_nodes) {
        roster_set_aside(&c->roster, suspect);
        notice(c, "%s\ngoing on without %s", error->text, c->roster.nodes[suspect]->info.name);
    } else if (!c->history.attempts ||
               c->now_ms - c->gathering_since_ms >= c->policy.join_timeout_ms) {
        decide_end(c, EXIT_OWN_FAILURE, "%s", error->text);
    } else if (is_certain && !c->said_waiting) {
        notice(c, "%s\nTrying again.", error->text);
        c->said_waiting = true;
    }
}

static void begin_round(struct coordinator *c)
{
    struct error error;
    c->round = round_create(&c->roster, c->last_round_number, send_to, c);
    char *difference = compare_scripts(c->round->infos, c->round->count);
    /* With a command for each node, different scripts may be meant. */
    if (difference && c->policy.has_one_launcher && !c->history.attempts)
        decide_end(c, EXIT_OWN_FAILURE, "%s. Copy it to every node, or use --sync.", difference);
    else if (difference)
        notice(c, "%s", difference);
    free(difference);
    if (c->end.text)
        end_round(c);
    else if (round_probe(c->round, &error) < 0)
        network_failed(c, &error);
}

static void gather(struct coordinator *c)
{
    if (c->history.attempts)
        roster_recall(&c->roster);
    if (c->roster.usable < c->policy.min_nodes || !has_majority(c))
        wait_for_nodes(c);
    else if (c->now_ms >= c->not_before_ms && !c->roster.silent && has_waited_enough(c) &&
             (!c->is_taking_over || quorum_has_outwaited_predecessor(&c->quorum, c->now_ms)))
        begin_round(c);
}

/* ---- An attempt ---- */

static void start_attempt(struct coordinator *c)
{
    struct strv lines = {0};
    if (!c->explained_mixture)
        compare_explain(c->round->infos, c->round->count, c->round->mixture, &lines);
    c->explained_mixture |= lines.count > 0;
    for (size_t i = 0; i < lines.count; i++)
        notice(c, "%s", lines.items[i]);
    strv_free(&lines);
    c->started_ms = c->now_ms;
    c->is_taking_over = c->probes_have_failed = false;
    c->roster.first = c->round->members[0].node;
    c->round->placement.lost_ms = c->trouble_ms ? c->now_ms - c->trouble_ms : 0;
    round_start(c->round, c->history.attempts++, c->history.restarts_used);
}

static void watch_probes(struct coordinator *c)
{
    struct error error;
    if (c->end.text || !has_majority(c)) {
        end_round(c);
    } else if (!c->round->waiting) {
        int result = round_judge_probes(c->round, &error);
        if (result < 0)
            network_failed(c, &error);
        else if (result > 0)
            start_attempt(c);
    }
}

static bool should_grow(const struct coordinator *c)
{
    /* Once a node has finished, the rest are about to. */
    return c->round->count < c->policy.max_nodes && c->roster.usable > c->round->count &&
           !c->round->verdict.first_to_finish.evidence &&
           c->now_ms - c->last_join_ms >= PROBE_RETRY_MS;
}

static void watch_ranks(struct coordinator *c)
{
    struct round *round = c->round;
    const struct suspect *cause = verdict_cause(&round->verdict);
    if (cause && !c->stop_at_ms)
        c->stop_at_ms = c->now_ms + CULPRIT_WAIT_MS;
    if (quorum_is_outvoted(&c->quorum, c->now_ms)) {
        if (round->stop_signal != SIGKILL) {
            verdict_add_node(&round->verdict, c->now_ms, -1, "most of the job's agents were lost");
            round_stop(round, SIGKILL);
        }
    } else if (round->phase == ROUND_STOPPING) {
        return;
    } else if (c->end.text ||
               (cause && (cause->evidence == EVIDENCE_FAILED || c->now_ms >= c->stop_at_ms))) {
        round_stop(round, SIGTERM);
    } else if (!cause && should_grow(c)) {
        notice(c, "a node has joined: starting again with more nodes");
        round_stop(round, SIGTERM);
    }
}

/* Moving rank 0 may strand its checkpoints, so its node gets one more chance than the others. */
static void set_aside_if_failing(struct coordinator *c, int number)
{
    const struct node *node = c->roster.nodes[number];
    if (c->history.same_node < FAILURES_TO_SET_ASIDE + (node->place == 0) ||
        c->roster.usable <= c->policy.min_nodes || node->is_set_aside)
        return;
    roster_set_aside(&c->roster, number);
    notice(c, "%s has failed %d times in a row, and is left out from now on", node->info.name,
           c->history.same_node);
}

/* A node that comes back only to be lost again would restart the job for ever, free of charge. */
static void bar_if_flapping(struct coordinator *c, int number)
{
    struct node *node = c->roster.nodes[number];
    if (c->history.same_node < LOSSES_TO_BAR || !c->policy.roster || node->is_barred)
        return;
    node->is_barred = true;
    notice(c, "%s has been lost %d times in a row, and is left out from now on", node->info.name,
           c->history.same_node);
}

static char *describe_failure(const struct coordinator *c, const struct suspect *cause)
{
    struct buffer report = {0};
    int lost = c->roster.count - c->roster.absent - c->roster.joined;
    buffer_printf(&report, "%sfirst cause: %s", cause->details, cause->headline);
    if (cause->node >= 0 && c->roster.nodes[cause->node]->state == NODE_LOST &&
        lost > c->roster.joined)
        buffer_printf(&report, " (as were most nodes, so %s may be the one that is cut off)",
                      c->roster.nodes[c->roster.own]->info.name);
    else if (c->history.same_cause > 1)
        buffer_printf(&report, " (the same failure %d times in a row)", c->history.same_cause);
    return buffer_take(&report);
}

static void restart_or_end(struct coordinator *c, const struct suspect *cause)
{
    struct history *history = &c->history;
    history_add_failure(history, cause, c->now_ms - c->started_ms);
    bool is_node_gone = cause->node < 0 || c->roster.nodes[cause->node]->is_set_aside;
    /* A minority must not end a job that the other side can carry on. */
    bool is_free = is_node_gone && policy_is_flexible(&c->policy) &&
                   (roster_count_willing(&c->roster) >= c->policy.min_nodes || !has_majority(c));
    char *report = describe_failure(c, cause);
    int64_t backoff_ms = history_backoff_ms(history);
    c->not_before_ms = c->now_ms + backoff_ms;
    if (is_free)
        notice(c, "%s%s", report, has_majority(c) ? "\ngoing on without it" : "");
    else if (history->restarts_used >= c->policy.max_restarts)
        decide_end(c, cause->exit_code, "%s", report);
    else if (backoff_ms)
        notice(c, "%s\nrestart %d of %d, in %g s since attempts fail at once", report,
               ++history->restarts_used, c->policy.max_restarts, (double)backoff_ms / 1000);
    else
        notice(c, "%s\nrestart %d of %d", report, ++history->restarts_used, c->policy.max_restarts);
    if (!c->end.text && !is_node_gone)
        set_aside_if_failing(c, cause->node);
    else if (is_free && cause->node >= 0)
        bar_if_flapping(c, cause->node);
    free(report);
}

static void finish_attempt(struct coordinator *c)
{
    const struct suspect *cause = verdict_cause(&c->round->verdict);
    c->trouble_ms = cause ? cause->since_ms : c->now_ms;
    if (cause && !c->end.text)
        restart_or_end(c, cause);
    else if (c->round->phase == ROUND_RUNNING)
        decide_end(c, 0, "%s", "");
    end_round(c);
    c->gathering_since_ms = c->now_ms;
    c->said_waiting = false;
}

/* After every event. Each step may make the next one due. */
static void advance(struct coordinator *c)
{
    if (c->has_ended)
        return;
    count_votes(c);
    if (c->round && c->round->phase == ROUND_PROBING)
        watch_probes(c);
    if (c->round && c->round->phase != ROUND_PROBING) {
        if (c->round->waiting)
            watch_ranks(c);
        else
            finish_attempt(c);
    }
    if (!c->round && !c->end.text)
        gather(c);
    if (!c->round && c->end.text) {
        c->has_ended = true;
        broadcast(c, &c->end);
    }
}

/* ---- Nodes coming and going ---- */

/* The node takes no further part. Its ranks may still be running. */
static void exclude(struct coordinator *c, int number, int64_t since_ms, const char *why)
{
    const struct node *node = c->roster.nodes[number];
    struct round *round = node->place >= 0 ? c->round : NULL;
    roster_set_aside(&c->roster, number);
    if (round && round->phase != ROUND_PROBING) {
        if (!round->members[node->place].is_done)
            verdict_add_node(&round->verdict, since_ms, number, why);
        return;
    }
    if (round)
        end_round(c);
    /* With a command for each node, the user may yet start that one again. */
    if (c->policy.has_one_launcher && !policy_allows_restarts(&c->policy))
        decide_end(c, EXIT_OWN_FAILURE, "%s", why);
    else
        notice(c, "%s", why);
}

static void lose(struct coordinator *c, int number)
{
    const struct node *node = c->roster.nodes[number];
    char *why = node->closed_ms ? xasprintf("%s was lost: its agent is gone", node->info.name)
                                : xasprintf("%s was lost: silent for over %g s", node->info.name,
                                            (double)c->policy.node_timeout_ms / 1000);
    if (!node->is_leaving)
        exclude(c, number, node->closed_ms ? node->closed_ms : node->heard_ms, why);
    send_to(c, number, &(struct control){.type = CONTROL_DISMISS});
    roster_lose(&c->roster, number);
    if (c->round)
        round_give_up_on(c->round, number);
    free(why);
}

static void leave(struct coordinator *c, int number, const char *reason)
{
    struct node *node = c->roster.nodes[number];
    if (node->is_leaving)
        return;
    node->is_leaving = true;
    char *why = xasprintf("%s left the job: %s", node->info.name, reason);
    exclude(c, number, c->now_ms, why);
    if (number == c->roster.own && !quorum_is_needed(&c->policy))
        decide_end(c, EXIT_OWN_FAILURE, "first cause: %s", why);
    free(why);
}

/* A user who tires of waiting for a failed job's ranks still wants to know why it failed. */
static void quit(struct coordinator *c, const struct control *message)
{
    const struct suspect *cause = c->round ? verdict_cause(&c->round->verdict) : NULL;
    if (cause && c->round->phase == ROUND_STOPPING && message->code != EXIT_PREEMPTED)
        decide_end(c, cause->exit_code, "%sfirst cause: %s", cause->details, cause->headline);
    decide_end(c, message->code, "%s", message->text);
}

int coordinator_admit(struct coordinator *c, int64_t now_ms, const struct control *join,
                      struct address peer, struct control *refusal)
{
    c->now_ms = now_ms;
    int number = roster_find(&c->roster, now_ms, &join->node, &c->refusal);
    *refusal =
        (struct control){.type = CONTROL_END, .code = EXIT_OWN_FAILURE, .text = c->refusal.text};
    if (number < 0)
        return -1;
    struct node *node = c->roster.nodes[number];
    bool is_known = node->state != NODE_ABSENT && token_equal(node->info.token, join->node.token);
    if (is_known && node->state == NODE_JOINED)
        return number;
    /* ddlaunch starts one agent on a host, so a new token there shows that the old one is over. */
    if (node->state == NODE_JOINED && c->policy.has_one_launcher && !c->has_ended) {
        coordinator_link_closed(c, now_ms, number);
        lose(c, number);
        advance(c);
    }
    /* Its predecessor's ranks must be over, and accounted for, before the number is used again. */
    if (c->has_ended || is_known || node->state == NODE_JOINED || node->place >= 0) {
        *refusal = c->has_ended ? c->end : (struct control){.type = CONTROL_DISMISS};
        return -1;
    }
    roster_admit(&c->roster, number, join);
    node->peer = peer;
    node->heard_ms = c->last_join_ms = now_ms;
    return number;
}

void coordinator_receive(struct coordinator *c, int64_t now_ms, int number,
                         const struct control *message)
{
    struct node *node = c->roster.nodes[number];
    c->now_ms = now_ms;
    if (node->state != NODE_JOINED)
        return;
    if (node->is_silent)
        notice(c, "%s answers again", node->info.name);
    roster_set_silent(&c->roster, number, false);
    node->heard_ms = now_ms;
    node->closed_ms = 0;
    if (message->type == CONTROL_JOIN || message->type == CONTROL_PING)
        answer_ping(c, number, message->sent_ms);
    if (message->type == CONTROL_JOIN && c->has_ended)
        send_to(c, number, &c->end);
    else if (message->type == CONTROL_JOIN && c->round)
        round_repeat(c->round, number);
    else if (message->type == CONTROL_QUIT)
        quit(c, message);
    else if (message->type == CONTROL_LEAVE)
        leave(c, number, message->text);
    else if (c->round && message->type == CONTROL_VITALS)
        watch_take(&c->watch, c->round, now_ms, number, message);
    else if (c->round)
        round_receive(c->round, now_ms, number, message);
    advance(c);
}

void coordinator_link_closed(struct coordinator *c, int64_t now_ms, int number)
{
    if (!c->roster.nodes[number]->closed_ms)
        c->roster.nodes[number]->closed_ms = now_ms;
}

void coordinator_grant_tie(struct coordinator *c, int64_t now_ms, int request)
{
    c->now_ms = now_ms;
    quorum_grant_tie(&c->quorum, request);
    advance(c);
}

static void watch_node(struct coordinator *c, int number, struct strv *newly_silent)
{
    const struct node *node = c->roster.nodes[number];
    int64_t silent_ms = c->now_ms - node->heard_ms;
    if ((node->closed_ms && c->now_ms - node->closed_ms >= COORDINATOR_REDIAL_MS) ||
        silent_ms >= c->policy.node_timeout_ms + COORDINATOR_SLACK_MS) {
        lose(c, number);
    } else if (silent_ms >= SILENT_MS && !node->is_silent) {
        roster_set_silent(&c->roster, number, true);
        strv_add(newly_silent, node->info.name);
    }
}

void coordinator_tick(struct coordinator *c, int64_t now_ms)
{
    struct strv silent = {0};
    c->now_ms = now_ms;
    for (int number = 0; number < c->roster.count && !c->has_ended; number++)
        if (c->roster.nodes[number]->state == NODE_JOINED && number != c->roster.own)
            watch_node(c, number, &silent);
    if (silent.count) {
        char *names = hostlist_fold(&silent);
        notice(c, "%s: silent for %d s, and counted as lost after %g s", names, SILENT_MS / 1000,
               (double)c->policy.node_timeout_ms / 1000);
        free(names);
    }
    strv_free(&silent);
    if (c->round)
        watch_judge(&c->watch, c->round, now_ms);
    advance(c);
}

struct coordinator *coordinator_create(int64_t now_ms, const struct policy *policy, int own_node,
                                       struct succession succession,
                                       const struct coordinator_actions *actions, void *context)
{
    struct coordinator *c = xcalloc(1, sizeof *c);
    *c = (struct coordinator){
        .policy = *policy,
        .actions = actions,
        .context = context,
        .now_ms = now_ms,
        .history = {.attempts = succession.attempts, .restarts_used = succession.restarts_used},
        .watch = {.say = warn_cb, .context = c},
        .gathering_since_ms = now_ms,
        .trouble_ms = succession.epoch > 0 ? now_ms : 0,
        .is_taking_over = succession.epoch > 0,
    };
    roster_init(&c->roster, &c->policy, own_node);
    quorum_init(&c->quorum, &c->roster, now_ms);
    if (succession.attempts && succession.first_node < c->roster.count)
        c->roster.first = succession.first_node;
    return c;
}

void coordinator_destroy(struct coordinator *c)
{
    if (!c)
        return;
    watch_end_attempt(&c->watch);
    round_destroy(c->round);
    roster_free(&c->roster);
    history_free(&c->history);
    free((char *)c->end.text);
    free(c);
}
