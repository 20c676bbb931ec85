/* libevent's timers, with callbacks that take only their context. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stdint.h>

typedef void timer_cb(void *context);

struct timer *timer_new(struct event_base *base, timer_cb *callback, void *context);
/* Accepts NULL, and may be called from the callback. */
void timer_free(struct timer *timer);
/* Each of these replaces the earlier setting. */
void timer_once(struct timer *timer, int64_t delay_ms);
void timer_every(struct timer *timer, int64_t period_ms);
void timer_stop(struct timer *timer);
bool timer_is_set(const struct timer *timer);
