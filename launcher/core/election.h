/* ddlaunch's part in keeping a split job from running twice: it names a new coordinator only for
 * a majority of the agents, and it gives a tie to one side only. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum standing {
    STANDING_UNKNOWN, /* out of reach, or not yet heard from */
    STANDING_JOINED,
    STANDING_ORPHAN, /* in reach, with no coordinator and no ranks */
};

struct election {
    int count;
    enum standing *standings;
    int orphans;
    int epoch;
    int coordinator;
    bool is_tie_granted;
    int64_t due_ms; /* 0 while there are too few orphans */
};

void election_init(struct election *election, int count);
void election_free(struct election *election);

void election_set_standing(struct election *election, int node, enum standing standing);
/* The node's agent is known to be dead. */
void election_bury(struct election *election, int node);
/* A coordinator asks for a tie, or gives one back. Returns whether to grant it. */
bool election_request_tie(struct election *election, int epoch, bool is_wanted);
/* Call often. Returns true after naming a new coordinator and epoch. */
bool election_run(struct election *election, int64_t now_ms);
