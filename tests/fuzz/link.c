/* An input is what a peer without the secret sends to either end of a control link. */
#include <signal.h>
#include <sodium.h>
#include <sys/socket.h>

#include "rendezvous/link.h"
#include "tests/fuzz/fuzz.h"

static void ready_cb(void *context, struct link *link)
{
    (void)context, (void)link;
    REQUIRE(!"a stranger was let in");
}

static void message_cb(void *context, struct link *link, const struct control *message)
{
    (void)message;
    ready_cb(context, link);
}

static void failed_cb(void *has_failed, struct link *link, int cause)
{
    (void)link, (void)cause;
    *(bool *)has_failed = true;
}

static void talk(const uint8_t *data, size_t size, bool is_dialler)
{
    static const struct link_handlers handlers = {ready_cb, message_cb, failed_cb};
    struct event_base *base = event_base_new();
    bool has_failed = false;
    int fds[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    struct link *link =
        link_open(base, fds[0], is_dialler, &(struct secret){{1}}, &handlers, &has_failed);
    for (size_t at = 0, piece = 1 + size % 64; at < size && !has_failed; at += piece) {
        REQUIRE(file_write_all(fds[1], data + at, piece < size - at ? piece : size - at) == 0);
        event_base_loop(base, EVLOOP_NONBLOCK);
    }
    shutdown(fds[1], SHUT_WR);
    while (!has_failed)
        REQUIRE(event_base_loop(base, EVLOOP_ONCE) == 0);
    link_close(link);
    file_close(&fds[1]);
    event_base_free(base);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    REQUIRE(sodium_init() >= 0);
    signal(SIGPIPE, SIG_IGN);
    talk(data, size, false);
    talk(data, size, true);
    return 0;
}
