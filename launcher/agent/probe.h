/* Finds out whether a TCP connection to an address reaches the agent that is meant. The prober
 * sends PROBE_FIRST_BYTE and a challenge; the answer is its hash under that agent's token. */
#pragma once

#include <event2/event.h>

#include "rendezvous/control.h"

enum { PROBE_FIRST_BYTE = 'P', PROBE_REQUEST_BYTES = 1 + sizeof(struct token) };

struct token probe_answer(const struct token *own, const uint8_t request[PROBE_REQUEST_BYTES]);

/* Gets the targets that failed, each with its cause. The probe is freed when it returns. */
typedef void probe_cb(void *context, struct probe_target *failed, int count);

/* The callback runs from the event loop. */
struct probe *probe_start(struct event_base *base, const struct probe_target *targets, int count,
                          probe_cb *callback, void *context);
/* Accepts NULL. */
void probe_cancel(struct probe *probe);
