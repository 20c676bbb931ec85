/* Decides when attempts start and end, and on which nodes. Events come in with their time, actions
 * go out through callbacks, and there is no clock or socket here. No callback calls back in.
 *
 * Two attempts never run together. A new one starts only when each node of the last has said that
 * its processes are gone, or has been silent for longer than its lease. Where ddlaunch might have
 * named another coordinator, this one also needs a majority of the agents, or ddlaunch's word on a
 * tie; without that it renews no lease, and has its ranks killed. */
#pragma once

#include "base/error.h"
#include "launcher/core/job.h"

/* Where a coordinator that takes over from a lost one starts. Zero for the first. */
struct succession {
    int epoch;
    int attempts, restarts_used;
    int first_node; /* where rank 0 last ran */
};

struct coordinator_actions {
    void (*send)(void *context, int node, const struct control *message);
    /* Asks ddlaunch to settle a tie, or with 0 gives up what it was granted. */
    void (*request_tie)(void *context, int request);
};

struct coordinator *coordinator_create(int64_t now_ms, const struct policy *policy, int own_node,
                                       struct succession succession,
                                       const struct coordinator_actions *actions, void *context);
void coordinator_destroy(struct coordinator *coordinator);

/* Returns the agent's number, or -1 with the message that it should be sent. The caller ties the
 * link to that number, and then passes the JOIN to coordinator_receive. */
int coordinator_admit(struct coordinator *coordinator, int64_t now_ms, const struct control *join,
                      struct address peer, struct control *refusal);
void coordinator_receive(struct coordinator *coordinator, int64_t now_ms, int node,
                         const struct control *message);
/* The agent closed its link, as it does when it dies. */
void coordinator_link_closed(struct coordinator *coordinator, int64_t now_ms, int node);
void coordinator_grant_tie(struct coordinator *coordinator, int64_t now_ms, int request);
/* About ten times a second. */
void coordinator_tick(struct coordinator *coordinator, int64_t now_ms);
