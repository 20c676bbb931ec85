/* Control and channel messages: whatever decodes must encode to something that decodes the same.
 * A control message also goes to a coordinator, as if from a peer that has joined. */
#include <string.h>

#include "launcher/core/channel.h"
#include "tests/fuzz/fuzz.h"

static void send_cb(void *context, int node, const struct control *message)
{
    (void)context, (void)node;
    struct buffer bytes = {0};
    control_encode(message, &bytes);
    buffer_free(&bytes);
}

static void request_tie_cb(void *context, int request)
{
    (void)context, (void)request;
}

static void join(struct coordinator *coordinator, int64_t now_ms, const struct control *message)
{
    struct control refusal;
    int node = coordinator_admit(coordinator, now_ms, message, ADDRESS_LOOPBACK, &refusal);
    if (node >= 0)
        coordinator_receive(coordinator, now_ms, node, message);
}

/* The message comes in each phase: gathering, probing and running. */
static void coordinate(const struct control *message)
{
    static const struct coordinator_actions actions = {send_cb, request_tie_cb};
    struct policy policy = {.min_nodes = 1, .max_nodes = 2, .join_timeout_ms = 100000};
    struct interface loopback = {.name = "lo", .address = ADDRESS_LOOPBACK};
    struct control own = {.type = CONTROL_JOIN,
                          .node = {.name = "own",
                                   .slots = 1,
                                   .min_nodes = 1,
                                   .max_nodes = 2,
                                   .interfaces = &loopback,
                                   .interface_count = 1}};
    struct coordinator *coordinator =
        coordinator_create(1, &policy, 0, (struct succession){0}, &actions, NULL);
    join(coordinator, 1, &own);
    for (int round = 1; round <= 3; round++) {
        int64_t now_ms = 2000 * round;
        if (message->type == CONTROL_JOIN)
            join(coordinator, now_ms, message);
        else
            coordinator_receive(coordinator, now_ms, 0, message);
        coordinator_receive(coordinator, now_ms, 0,
                            &(struct control){.type = CONTROL_PROBED, .round = round});
        coordinator_tick(coordinator, now_ms + 1000);
    }
    coordinator_destroy(coordinator);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct buffer once = {0}, twice = {0};
    struct control control;
    struct channel_message channel;
    if (control_decode(data, size, &arena, &control)) {
        coordinate(&control);
        control_encode(&control, &once);
        REQUIRE(control_decode(once.data, once.length, &arena, &control));
        control_encode(&control, &twice);
    } else if (channel_decode(data, size, &arena, &channel)) {
        channel_encode(&channel, &once);
        REQUIRE(channel_decode(once.data, once.length, &arena, &channel));
        channel_encode(&channel, &twice);
    }
    REQUIRE(once.length == twice.length &&
            memcmp(buffer_text(&once), buffer_text(&twice), once.length) == 0);
    buffer_free(&once);
    buffer_free(&twice);
    arena_free(&arena);
    return 0;
}
