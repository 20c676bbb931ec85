#include "launcher/spawn/deadline.h"

#include <stdlib.h>

#include "base/clock.h"

enum { SHORTEST_WAIT_MS = 20 };

struct deadline {
    const struct prompts *prompts;
    struct event *timer;
    void (*expired)(void *context);
    void *context;
    int64_t due_ms;
};

static int64_t now_ms(const struct deadline *deadline)
{
    return clock_now_ms() - prompts_open_ms(deadline->prompts);
}

static void wait_ms(struct deadline *deadline, int64_t duration_ms)
{
    struct timeval wait = clock_timeval(duration_ms);
    evtimer_add(deadline->timer, &wait);
}

static void timer_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct deadline *deadline = context;
    int64_t left_ms = deadline->due_ms - now_ms(deadline);
    if (left_ms > 0)
        wait_ms(deadline, left_ms > SHORTEST_WAIT_MS ? left_ms : SHORTEST_WAIT_MS);
    else
        deadline->expired(deadline->context);
}

struct deadline *deadline_create(struct event_base *base, const struct prompts *prompts,
                                 void (*expired)(void *context), void *context)
{
    struct deadline *deadline = xcalloc(1, sizeof *deadline);
    *deadline = (struct deadline){.prompts = prompts, .expired = expired, .context = context};
    deadline->timer = evtimer_new(base, timer_cb, deadline);
    return deadline;
}

void deadline_set(struct deadline *deadline, int64_t duration_ms)
{
    deadline->due_ms = now_ms(deadline) + duration_ms;
    if (duration_ms)
        wait_ms(deadline, duration_ms);
    else
        evtimer_del(deadline->timer);
}

bool deadline_is_set(const struct deadline *deadline)
{
    return evtimer_pending(deadline->timer, NULL);
}

void deadline_destroy(struct deadline *deadline)
{
    if (deadline)
        event_free(deadline->timer);
    free(deadline);
}
