#include "launcher/core/election.h"

#include <stdlib.h>

#include "base/alloc.h"

/* Lets the last orphans report, and lets a coordinator that is still there ask for a tie first. */
enum {
    SETTLE_MS = 1500,
    INCUMBENT_MS =
        3000, /* more if it is in reach: new agents may be waiting for it to admit them */
};

void election_init(struct election *election, int count)
{
    *election = (struct election){.count = count,
                                  .standings = xcalloc((size_t)count, sizeof(enum standing))};
}

void election_free(struct election *election)
{
    free(election->standings);
}

void election_set_standing(struct election *election, int node, enum standing standing)
{
    election->orphans +=
        (standing == STANDING_ORPHAN) - (election->standings[node] == STANDING_ORPHAN);
    election->standings[node] = standing;
}

void election_bury(struct election *election, int node)
{
    election_set_standing(election, node, STANDING_UNKNOWN);
    if (node == election->coordinator)
        election->is_tie_granted = false;
}

bool election_request_tie(struct election *election, int epoch, bool is_wanted)
{
    if (epoch != election->epoch)
        return false;
    election->is_tie_granted = is_wanted;
    return is_wanted;
}

bool election_run(struct election *election, int64_t now_ms)
{
    int votes = 2 * election->orphans + !election->is_tie_granted;
    if (votes <= election->count || !election->orphans) {
        election->due_ms = 0;
        return false;
    }
    if (!election->due_ms)
        election->due_ms = now_ms + SETTLE_MS;
    bool has_incumbent = election->standings[election->coordinator] == STANDING_JOINED;
    if (now_ms < election->due_ms + (has_incumbent ? INCUMBENT_MS : 0))
        return false;
    for (int node = election->count - 1; node >= 0; node--) {
        if (election->standings[node] == STANDING_ORPHAN)
            election->coordinator = node;
        election_set_standing(election, node, STANDING_UNKNOWN);
    }
    election->epoch++;
    election->is_tie_granted = false;
    election->due_ms = 0;
    return true;
}
