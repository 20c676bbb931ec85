#include "rendezvous/timer.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"

struct timer {
    struct event *event;
    int64_t period_ms; /* 0: once */
    timer_cb *callback;
    void *context;
};

static void arm(struct timer *timer, int64_t delay_ms, int64_t period_ms)
{
    struct timeval delay = clock_timeval(delay_ms);
    timer->period_ms = period_ms;
    evtimer_add(timer->event, &delay);
}

static void fired_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct timer *timer = context;
    if (timer->period_ms)
        timer_every(timer, timer->period_ms);
    timer->callback(timer->context);
}

struct timer *timer_new(struct event_base *base, timer_cb *callback, void *context)
{
    struct timer *timer = xcalloc(1, sizeof *timer);
    *timer = (struct timer){evtimer_new(base, fired_cb, timer), 0, callback, context};
    return timer;
}

void timer_free(struct timer *timer)
{
    if (timer)
        event_free(timer->event);
    free(timer);
}

void timer_once(struct timer *timer, int64_t delay_ms)
{
    arm(timer, delay_ms, 0);
}

void timer_every(struct timer *timer, int64_t period_ms)
{
    arm(timer, period_ms, period_ms);
}

void timer_stop(struct timer *timer)
{
    evtimer_del(timer->event);
}

bool timer_is_set(const struct timer *timer)
{
    return evtimer_pending(timer->event, NULL);
}
