/* An agent's right to run ranks, which lasts as long as its coordinator answers. */
#pragma once

#include "rendezvous/control.h"

/* A zeroed lease is not held. */
struct lease {
    int64_t answered_ms; /* when the newest ping that was answered was sent */
    int64_t closed_ms;   /* when the coordinator closed the link; 0 once it has answered since */
};

static inline void lease_renew(struct lease *lease, int64_t ping_sent_ms)
{
    *lease =
        (struct lease){ping_sent_ms > lease->answered_ms ? ping_sent_ms : lease->answered_ms, 0};
}

static inline bool lease_has_expired(const struct lease *lease, int64_t now_ms,
                                     int64_t node_timeout_ms)
{
    return lease->answered_ms &&
           (now_ms - lease->answered_ms >= node_timeout_ms + AGENT_SLACK_MS ||
            (lease->closed_ms && now_ms - lease->closed_ms >= AGENT_REDIAL_MS));
}
