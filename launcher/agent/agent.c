#include "launcher/agent/agent.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/agent/container.h"
#include "launcher/agent/descendants.h"
#include "launcher/agent/guard.h"
#include "launcher/agent/membership.h"
#include "launcher/agent/ranks.h"
#include "launcher/agent/surroundings.h"
#include "launcher/sync/tree.h"
#include "rendezvous/timer.h"

enum {
    FAREWELL_MS = 1000,
    FAREWELL_POLL_MS = 1,
    LINGER_MS = 7 * 24 * 3600 * 1000 /* for a reader, if the outcome cannot be left in a file */
};

struct agent {
    struct event_base *base;
    struct children *children;
    struct session *session;
    struct arena arena;
    struct job job;
    bool has_job, was_dialled;
    struct prepared node;
    struct membership *membership;
    struct output *output;
    struct input *input;
    struct monitor *monitor;
    struct ranks *ranks;
    struct container *container; /* with --image, in place of the four above */

    /* The outcome that we give ourselves, once our ranks are gone, if the coordinator gives none.
     */
    struct channel_message quit;
    bool is_quitting, is_leaving;
    struct channel_message outcome;
    bool has_outcome, sent_outcome;
    bool is_forced; /* nobody waits for output or for an answer */
    bool is_stuck;
    bool is_evicted; /* Slurm has sent SIGTERM, and ddlaunch finds out why */
    int64_t outcome_ms;
    struct timer *check;
};

/* Decisions about ending are made from the loop, where no caller is in the middle of something. */
static void check_soon(struct agent *agent)
{
    timer_once(agent->check, 0);
}

static void set_outcome(void *context, enum channel_type type, int code, const char *text)
{
    struct agent *agent = context;
    if (agent->has_outcome)
        return;
    agent->has_outcome = true;
    agent->outcome_ms = clock_now_ms();
    agent->outcome = (struct channel_message){
        .type = type, .code = code, .text = arena_strdup(&agent->arena, text)};
    if (agent->membership)
        membership_hang_up(agent->membership);
    /* Without a lease, ranks may take their time only if no other attempt can follow. */
    if (agent->ranks)
        ranks_stop(agent->ranks, policy_allows_restarts(&agent->job.policy) ? SIGKILL : SIGTERM);
    check_soon(agent);
}

static void deliver_outcome(struct agent *agent)
{
    if (membership_is_needed(agent->membership) &&
        clock_now_ms() - agent->outcome_ms < FAREWELL_MS) {
        timer_once(agent->check, FAREWELL_POLL_MS);
        return;
    }
    if (!session_has_reader(agent->session)) {
        session_spool(agent->session);
        agent->is_forced |= clock_now_ms() - agent->outcome_ms >= LINGER_MS;
    }
    if (agent->output)
        output_pump(agent->output);
    if (agent->output && !output_is_sent(agent->output) && !agent->is_forced && !agent->is_stuck)
        return;
    agent->outcome.number = agent->is_stuck;
    if (!agent->sent_outcome)
        session_send(agent->session, agent->outcome);
    agent->sent_outcome = true;
    if (session_is_settled(agent->session) || agent->is_forced)
        event_base_loopbreak(agent->base);
}

static void check_cb(void *context)
{
    struct agent *agent = context;
    if (!ranks_are_idle(agent->ranks) && !agent->is_stuck)
        return;
    /* A coordinator that leaves stays to tell the others, unless ddlaunch can name another. */
    const struct policy *policy = &agent->job.policy;
    bool may_go_alone =
        agent->is_leaving && (!membership_is_needed(agent->membership) ||
                              (policy->has_one_launcher && policy_allows_restarts(policy)));
    bool expects_verdict = membership_is_live(agent->membership) && !agent->is_forced &&
                           !agent->is_stuck && !may_go_alone;
    if (agent->is_quitting && !expects_verdict)
        set_outcome(agent, agent->quit.type, agent->quit.code, agent->quit.text);
    if (agent->has_outcome)
        deliver_outcome(agent);
    else if (agent->membership)
        membership_rejoin(agent->membership);
}

/* `leaves` is for this node alone, where the job may be able to go on without it. */
static void quit(struct agent *agent, bool leaves, int signal, int code, const char *text)
{
    if (!agent->is_quitting) {
        agent->is_quitting = true;
        agent->is_leaving = leaves;
        agent->quit = (struct channel_message){.type = leaves ? CHANNEL_FAILED : CHANNEL_ENDED,
                                               .code = code,
                                               .text = arena_strdup(&agent->arena, text)};
        if (agent->membership)
            membership_announce(agent->membership,
                                &(struct control){.type = leaves ? CONTROL_LEAVE : CONTROL_QUIT,
                                                  .code = code,
                                                  .text = text});
    }
    agent->is_forced |= signal == SIGKILL;
    if (agent->ranks)
        ranks_stop(agent->ranks, signal);
    check_soon(agent);
}

static void obey_stop(struct agent *agent, const struct channel_message *stop)
{
    quit(agent,
         agent->has_job && !agent->job.policy.has_one_launcher && stop->code != EXIT_PREEMPTED,
         stop->number, stop->code, stop->text);
}

/* ---- Ranks ---- */

static void rank_exited_cb(void *context, const struct rank_exit *exit)
{
    struct agent *agent = context;
    struct control report = {.type = CONTROL_RANK_EXIT, .exit = *exit};
    bool has_failed = exit->code || exit->signal || exit->was_failing;
    if (!agent->job.is_private || !has_failed)
        report.exit.last_words = report.exit.log_path = NULL;
    if (agent->job.is_under_slurm && exit->was_told_to_stop && exit->signal)
        session_send(agent->session, (struct channel_message){.type = CHANNEL_UNSAVED});
    membership_report(agent->membership, &report);
}

static void ranks_idle_cb(void *context)
{
    struct agent *agent = context;
    membership_report(agent->membership, &(struct control){.type = CONTROL_IDLE});
    check_soon(agent);
}

static void ranks_stuck_cb(void *context, const char *text)
{
    struct agent *agent = context;
    agent->is_stuck = true;
    quit(agent, true, SIGTERM, EXIT_OWN_FAILURE, text);
}

static void vitals_cb(void *context, const struct vitals *vitals)
{
    struct agent *agent = context;
    membership_tell(agent->membership, (struct control){.type = CONTROL_VITALS, .vitals = *vitals});
}

static void start_attempt(struct agent *agent, const struct placement *placement)
{
    if (agent->job.is_dry_run) {
        char *plan = ranks_describe(agent->ranks, placement);
        session_send(agent->session, (struct channel_message){.type = CHANNEL_PLAN, .text = plan});
        free(plan);
    }
    if (agent->job.is_dry_run || agent->is_quitting || agent->is_evicted) {
        ranks_idle_cb(agent);
        return;
    }
    session_send(agent->session, (struct channel_message){.type = CHANNEL_STARTED,
                                                          .number = agent->node.info.slots,
                                                          .placement = *placement});
    ranks_start(agent->ranks, placement);
}

static void order_cb(void *context, const struct control *order)
{
    struct agent *agent = context;
    if (order->type == CONTROL_WARNING) {
        monitor_pass_on(agent->monitor, order);
    } else if (order->type == CONTROL_STOP) {
        children_reap(agent->children); /* a rank that has already died did so by itself */
        ranks_obey_stop(agent->ranks, order->code == SIGKILL ? SIGKILL : SIGTERM);
    } else if (ranks_are_idle(agent->ranks) &&
               order->placement.interface < agent->node.info.interface_count) {
        start_attempt(agent, &order->placement);
    }
}

static void lease_lost_cb(void *context)
{
    struct agent *agent = context;
    ranks_stop(agent->ranks, SIGKILL);
    check_soon(agent);
}

/* ---- ddlaunch ---- */

static int open_for_work(struct agent *agent, struct error *error)
{
    static const struct membership_handlers membership_handlers = {order_cb, lease_lost_cb,
                                                                   set_outcome};
    static const struct ranks_handlers ranks_handlers = {rank_exited_cb, ranks_idle_cb,
                                                         ranks_stuck_cb};
    agent->output =
        output_create(agent->base, agent->session, &agent->job, &agent->node.env, error);
    if (!agent->output ||
        !(agent->membership = membership_create(&agent->node, &membership_handlers, agent, error)))
        return -1;
    surroundings_check(&agent->node);
    agent->input = input_create(agent->base, agent->session);
    session_send(
        agent->session,
        (struct channel_message){
            .type = CHANNEL_PREPARED,
            .text = agent->job.outlives_channel ? session_accept_handovers(agent->session) : "",
            .dial = membership_whereabouts(agent->membership, &agent->arena)});
    agent->monitor = monitor_create(&agent->node, vitals_cb, agent);
    agent->ranks = ranks_create(&agent->node, agent->output, agent->input, agent->monitor,
                                &ranks_handlers, agent);
    return 0;
}

static void container_ended_cb(void *context, const struct channel_message *outcome)
{
    struct agent *agent = context;
    if (outcome->type == CHANNEL_STOP) {
        obey_stop(agent, outcome);
        return;
    }
    agent->is_stuck = outcome->number;
    set_outcome(agent, outcome->type, outcome->code, outcome->text);
}

static void prepared_cb(void *context, const char *failure)
{
    struct agent *agent = context;
    struct error error;
    if (!agent->has_outcome && !failure && *agent->job.image)
        agent->container = container_start(&agent->node, container_ended_cb, agent);
    else if (!agent->has_outcome && (failure || open_for_work(agent, &error) < 0))
        set_outcome(agent, CHANNEL_FAILED, EXIT_OWN_FAILURE, failure ? failure : error.text);
}

static void message_cb(void *context, const struct channel_message *message)
{
    struct agent *agent = context;
    if (message->type == CHANNEL_JOB && !agent->has_job && message->job.command.count) {
        agent->has_job = true;
        agent->job = channel_copy(message, &agent->arena).job;
        char *log_dir = tree_expand_home(agent->job.log_dir);
        agent->job.log_dir = arena_strdup(&agent->arena, log_dir);
        free(log_dir);
        prepare_node(&agent->node, agent->children, agent->session, &agent->job, prepared_cb,
                     agent);
    } else if (container_is_up(agent->container)) {
        agent->was_dialled |= message->type == CHANNEL_DIAL;
        container_send(agent->container, message);
    } else if (message->type == CHANNEL_STOP) {
        container_destroy(agent->container); /* which may be pulling its image */
        agent->container = NULL;
        obey_stop(agent, message);
    } else if (!agent->ranks || agent->has_outcome) {
        return;
    } else if (message->type == CHANNEL_DIAL) {
        agent->job.policy.roster = message->dial.roster;
        agent->was_dialled = true;
        membership_dial(agent->membership, message);
    } else if (message->type == CHANNEL_INPUT) {
        input_feed(agent->input, message->bytes);
    } else if (message->type == CHANNEL_SIGNAL) {
        ranks_signal(agent->ranks, message->number);
    } else if (message->type == CHANNEL_PATIENCE) {
        ranks_set_patience(agent->ranks, message->number);
    } else if (message->type == CHANNEL_TIE) {
        membership_grant_tie(agent->membership, message->number);
    }
}

static void session_changed_cb(void *context)
{
    struct agent *agent = context;
    if (agent->output)
        output_pump(agent->output);
    if (container_is_up(agent->container))
        container_session_changed(agent->container);
    if (agent->has_outcome || agent->is_quitting)
        check_soon(agent);
}

static void session_closed_cb(void *context)
{
    struct agent *agent = context;
    if (agent->job.is_contained) /* whoever could have stopped the container is gone */
        event_base_loopbreak(agent->base);
    else if (!agent->job.outlives_channel || !agent->was_dialled)
        message_cb(agent, &(struct channel_message){.type = CHANNEL_STOP,
                                                    .number = SIGTERM,
                                                    .code = EXIT_OWN_FAILURE,
                                                    .text = "ddlaunch is gone"});
    session_changed_cb(agent);
}

/* The ranks have had the signal too, unless they are in a container, out of Slurm's sight. */
static void take_slurm_signal(struct agent *agent, int number)
{
    if (agent->is_evicted)
        return;
    agent->is_evicted = number == SIGTERM;
    session_send(agent->session,
                 (struct channel_message){.type = CHANNEL_SIGNALLED, .number = number});
    if (!agent->ranks)
        return;
    if (number == SIGTERM)
        ranks_set_patience(agent->ranks, true);
    if (number == SIGTERM && agent->job.is_contained)
        ranks_stop(agent->ranks, SIGTERM);
    else if (number == SIGTERM)
        ranks_note_stop(agent->ranks);
    else if (agent->job.is_contained)
        ranks_signal(agent->ranks, number);
}

static void signal_cb(evutil_socket_t number, short what, void *context)
{
    (void)what;
    struct agent *agent = context;
    if (number == GUARD_DIED_SIGNAL) {
        event_base_loopbreak(agent->base);
    } else if (container_is_up(agent->container) && number != SIGHUP) {
        container_signal(agent->container, number);
    } else if (agent->job.is_under_slurm && number != SIGHUP && number != SIGINT) {
        take_slurm_signal(agent, number);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
        if (agent->ranks)
            ranks_signal(agent->ranks, number);
    } else if (number != SIGHUP) {
        quit(agent, true, SIGTERM, EXIT_OWN_FAILURE,
             number == SIGTERM ? "its agent got SIGTERM" : "its agent got SIGINT");
    }
}

static void agent_free(struct agent *agent)
{
    container_destroy(agent->container);
    ranks_destroy(agent->ranks);
    monitor_destroy(agent->monitor);
    input_destroy(agent->input);
    output_destroy(agent->output);
    membership_destroy(agent->membership);
    prepared_free(&agent->node);
    session_destroy(agent->session);
    timer_free(agent->check);
    children_destroy(agent->children);
    arena_free(&agent->arena);
}

int agent_run(void)
{
    static const struct session_handlers handlers = {message_cb, session_changed_cb,
                                                     session_closed_cb};
    struct agent agent = {.base = event_base_new()};
    if (!agent.base)
        return EXIT_OWN_FAILURE;
    const int numbers[] = {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, GUARD_DIED_SIGNAL};
    struct event *signals[COUNT_OF(numbers)];
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        signals[i] = evsignal_new(agent.base, numbers[i], signal_cb, &agent);
        event_add(signals[i], NULL);
    }
    agent.children = children_create(agent.base);
    agent.check = timer_new(agent.base, check_cb, &agent);
    agent.session = session_create(agent.base, &handlers, &agent);
    event_base_dispatch(agent.base);
    descendants_kill_all(); /* before our links close, which tells others that our ranks are gone */
    agent_free(&agent);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        event_free(signals[i]);
    event_base_free(agent.base);
    return agent.sent_outcome ? 0 : EXIT_OWN_FAILURE;
}
