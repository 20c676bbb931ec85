#include "launcher/agent/probe.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/core/network.h"
#include "rendezvous/timer.h"

/* From the last answer, so that a busy machine is not taken for a firewall. It covers one lost SYN.
 */
enum { PATIENCE_MS = 2000 };

struct attempt {
    struct probe *probe;
    struct probe_target *target;
    int fd;
    struct event *event;
};

struct probe {
    struct probe_target *targets;
    struct attempt *attempts;
    int count, open;
    uint8_t request[PROBE_REQUEST_BYTES];
    struct timer *deadline;
    probe_cb *callback;
    void *context;
};

struct token probe_answer(const struct token *own, const uint8_t request[PROBE_REQUEST_BYTES])
{
    struct token answer;
    crypto_generichash(answer.bytes, sizeof answer.bytes, request, PROBE_REQUEST_BYTES, own->bytes,
                       sizeof own->bytes);
    return answer;
}

static void close_attempt(struct attempt *attempt)
{
    if (attempt->event)
        event_free(attempt->event);
    attempt->event = NULL;
    file_close(&attempt->fd);
}

static void settle(struct attempt *attempt, int failure)
{
    struct probe *probe = attempt->probe;
    attempt->target->failure = failure;
    close_attempt(attempt);
    if (--probe->open == 0 || !failure)
        timer_once(probe->deadline, probe->open ? PATIENCE_MS : 0);
}

static void answered_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct attempt *attempt = context;
    struct token answer;
    bool is_right =
        read(fd, &answer, sizeof answer) == sizeof answer &&
        token_equal(answer, probe_answer(&attempt->target->token, attempt->probe->request));
    settle(attempt, is_right ? 0 : NETWORK_WRONG_ANSWER);
}

static void connected_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct attempt *attempt = context;
    struct event_base *base = event_get_base(attempt->event);
    if (write(fd, attempt->probe->request, PROBE_REQUEST_BYTES) < 0) {
        settle(attempt, errno);
        return;
    }
    event_assign(attempt->event, base, fd, EV_READ, answered_cb, attempt);
    event_add(attempt->event, NULL);
}

static void finish_cb(void *context)
{
    struct probe *probe = context;
    int failed = 0;
    for (int i = 0; i < probe->count; i++)
        if (probe->targets[i].failure)
            probe->targets[failed++] = probe->targets[i];
    probe->callback(probe->context, probe->targets, failed);
    probe_cancel(probe);
}

struct probe *probe_start(struct event_base *base, const struct probe_target *targets, int count,
                          probe_cb *callback, void *context)
{
    struct probe *probe = xcalloc(1, sizeof *probe);
    *probe = (struct probe){.targets = xcalloc((size_t)count, sizeof *probe->targets),
                            .attempts = xcalloc((size_t)count, sizeof *probe->attempts),
                            .count = count,
                            .open = count,
                            .request = {PROBE_FIRST_BYTE},
                            .deadline = timer_new(base, finish_cb, probe),
                            .callback = callback,
                            .context = context};
    randombytes_buf(probe->request + 1, sizeof probe->request - 1);
    timer_once(probe->deadline, count ? PATIENCE_MS : 0);
    for (int i = 0; i < count; i++) {
        struct attempt *attempt = &probe->attempts[i];
        probe->targets[i] = targets[i];
        probe->targets[i].failure = ETIMEDOUT;
        *attempt = (struct attempt){probe, &probe->targets[i],
                                    socket_connect(targets[i].address, targets[i].port), NULL};
        if (attempt->fd < 0) {
            settle(attempt, errno);
            continue;
        }
        attempt->event = event_new(base, attempt->fd, EV_WRITE, connected_cb, attempt);
        event_add(attempt->event, NULL);
    }
    return probe;
}

void probe_cancel(struct probe *probe)
{
    if (!probe)
        return;
    for (int i = 0; i < probe->count; i++)
        close_attempt(&probe->attempts[i]);
    timer_free(probe->deadline);
    free(probe->attempts);
    free(probe->targets);
    free(probe);
}
