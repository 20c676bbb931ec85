#include "launcher/agent/container.h"

#include <signal.h>
#include <stdlib.h>

#include "launcher/agent/container_plan.h"
#include "launcher/agent/image.h"
#include "launcher/spawn/local.h"
#include "rendezvous/timer.h"
#include "rendezvous/wire.h"

#define USER_ADVICE                                                                                \
    "the container must run as you or as root, since ddlaunch's agent and logs are private: "      \
    "leave out --docker-arg=--user, or log in as that user"

enum {
    START_LIMIT_MS = 300000,
    /* Once told to stop. A client that is killed halfway may leave an unstarted container. */
    LAST_CHANCE_MS = 5000,
    ABSENT_LIMIT_BYTES = 64 << 20, /* of output, kept for a ddlaunch that is out of reach */
};

struct container {
    const struct prepared *node;
    struct container_plan plan;
    struct image *image;
    struct local_start *client;
    struct timer *deadline;
    struct wire *wire;
    int64_t received, acknowledged;
    size_t unread_bytes;
    bool has_greeted, was_terminated, is_hurried;
    struct channel_message stop; /* one that came before the greeting; its text is set */
    struct channel_message outcome;
    bool has_outcome;
    container_cb *callback;
    void *context;
};

static void fail(struct container *container, const char *why)
{
    container->callback(
        container->context,
        &(struct channel_message){.type = CHANNEL_FAILED, .code = EXIT_OWN_FAILURE, .text = why});
}

static void hurry_start(struct container *container)
{
    if (!container->has_greeted && !container->is_hurried)
        timer_once(container->deadline, LAST_CHANCE_MS);
    container->is_hurried = true;
}

/* ---- The channel ---- */

void container_send(struct container *container, const struct channel_message *message)
{
    struct buffer bytes = {0};
    if (!container->has_greeted && message->type == CHANNEL_STOP) {
        container->stop = channel_copy(message, &container->plan.arena);
        hurry_start(container);
    }
    if (!container->wire)
        return;
    channel_encode(message, &bytes);
    wire_send(container->wire, bytes.data, bytes.length);
    buffer_free(&bytes);
}

/* A slow reader slows the ranks, as it would without us. An absent one must not. */
void container_session_changed(struct container *container)
{
    const struct session *session = container->node->session;
    if (session_has_room(session))
        container->unread_bytes = 0;
    if (container->acknowledged == container->received ||
        (!session_has_room(session) && session_has_reader(session) && !container->has_outcome))
        return;
    container->acknowledged = container->received;
    container_send(container,
                   &(struct channel_message){.type = CHANNEL_ACK, .sequence = container->received});
}

static void pass_output(struct container *container, const struct channel_message *message)
{
    bool had_room = container->unread_bytes < ABSENT_LIMIT_BYTES;
    container->unread_bytes += message->bytes.length;
    if (container->unread_bytes < ABSENT_LIMIT_BYTES)
        session_send(container->node->session, *message);
    else if (had_room)
        session_send(
            container->node->session,
            (struct channel_message){
                .type = CHANNEL_NODE_NOTICE,
                .text = "some output is left out here; the ranks' logs on the node have it"});
}

static void pass_up(struct container *container, struct channel_message *message)
{
    const struct prepared *node = container->node;
    container->received = message->sequence;
    if (message->type == CHANNEL_PREPARED && node->job->outlives_channel)
        message->text = session_accept_handovers(node->session);
    if (message->type == CHANNEL_FAILED || message->type == CHANNEL_ENDED) {
        container->outcome = channel_copy(message, &container->plan.arena);
        container->has_outcome = true;
        if (message->type == CHANNEL_FAILED && message->code == EXIT_OWN_FAILURE &&
            docker_shuts_user_out(&container->plan.run, message->text))
            container->outcome.text =
                arena_printf(&container->plan.arena, "%s; " USER_ADVICE, message->text);
    } else if (message->type == CHANNEL_OUTPUT) {
        pass_output(container, message);
    } else {
        session_send(node->session, *message);
    }
    container_session_changed(container);
}

static void closed_cb(void *context, int cause)
{
    (void)cause;
    struct container *container = context;
    wire_close(container->wire);
    container->wire = NULL;
}

static void frame_cb(void *context, const void *bytes, size_t length)
{
    struct arena arena = {0};
    struct channel_message message;
    if (!channel_decode(bytes, length, &arena, &message))
        closed_cb(context, 0);
    else if (message.type != CHANNEL_BEAT)
        pass_up(context, &message);
    arena_free(&arena);
}

/* ---- Docker's client ---- */

static void ready_cb(void *context, int to_agent, int from_agent)
{
    static const struct wire_handlers handlers = {.frame = frame_cb, .closed = closed_cb};
    struct container *container = context;
    timer_stop(container->deadline);
    container->has_greeted = true;
    container->wire = wire_open(children_base(container->node->children), from_agent, to_agent,
                                CHANNEL_LIMIT_BYTES, &handlers, container);
    container_send(container, container->stop.text ? &container->stop : &container->plan.job);
}

static void run(struct container *container);

static void ended_cb(void *context, int exit_code, const char *words)
{
    struct container *container = context;
    struct docker_run *settings = &container->plan.run;
    container->client = NULL;
    timer_stop(container->deadline);
    closed_cb(container, 0);
    if (container->has_outcome) {
        container->callback(container->context, &container->outcome);
    } else if (!container->has_greeted && !settings->limits_memlock &&
               docker_refuses_memlock(words)) {
        if (container->node->info.has_rdma)
            session_say(container->node->session, CHANNEL_NODE_NOTICE,
                        "Docker may not lift the limit on locked memory, which RDMA needs lifted: "
                        "set LimitMEMLOCK=infinity for its service");
        settings->limits_memlock = true;
        run(container);
    } else if (!container->has_greeted && docker_shuts_user_out(settings, words)) {
        fail(container, USER_ADVICE);
    } else {
        char *why = container->has_greeted
                        ? xasprintf("its container ended with status %d", exit_code)
                        : docker_explain(words, settings->image);
        fail(container, why);
        free(why);
    }
}

static void run(struct container *container)
{
    static const struct agent_start_handlers handlers = {.ready = ready_cb, .ended = ended_cb};
    struct container_plan *plan = &container->plan;
    struct strv argv = {0};
    struct error error;
    docker_run_command(&plan->run, &argv);
    container->client = local_start(container->node->children, argv.items, plan->client_env.items,
                                    &handlers, container, &error);
    strv_free(&argv);
    if (container->client)
        timer_once(container->deadline, container->is_hurried ? LAST_CHANCE_MS : START_LIMIT_MS);
    else
        fail(container, error.text);
}

static void too_slow_cb(void *context)
{
    struct container *container = context;
    local_start_cancel(container->client);
    container->client = NULL;
    if (container->stop.text)
        container->callback(container->context, &container->stop);
    else if (container->is_hurried)
        fail(container, "its agent got a signal to end before Docker had started the container");
    else
        fail(container, "Docker did not start the container in five minutes");
}

/* The client passes signals on, but gives up at its third SIGTERM. Slurm signals it by itself. */
void container_signal(struct container *container, int number)
{
    bool stops = number == SIGTERM || number == SIGINT;
    if (!container->node->job->is_under_slurm && !(stops && container->was_terminated))
        local_start_signal(container->client, number);
    if (!container->node->job->is_under_slurm && stops)
        hurry_start(container);
    container->was_terminated |= stops;
}

bool container_is_up(const struct container *container)
{
    return container && container->client;
}

static void fetched_cb(void *context, const char *failure, bool is_rootless)
{
    struct container *container = context;
    container->plan.run.is_rootless = is_rootless;
    if (failure)
        fail(container, failure);
    else
        run(container);
}

struct container *container_start(const struct prepared *node, container_cb *callback,
                                  void *context)
{
    struct container *container = xcalloc(1, sizeof *container);
    struct error error;
    *container = (struct container){.node = node, .callback = callback, .context = context};
    container->deadline = timer_new(children_base(node->children), too_slow_cb, container);
    if (container_plan_make(&container->plan, node, &error) < 0)
        fail(container, error.text);
    else
        container->image = image_fetch(node, &container->plan.client_env, fetched_cb, container);
    return container;
}

void container_destroy(struct container *container)
{
    if (!container)
        return;
    wire_close(container->wire);
    if (container->client)
        local_start_cancel(container->client);
    image_destroy(container->image);
    timer_free(container->deadline);
    container_plan_free(&container->plan);
    free(container);
}
