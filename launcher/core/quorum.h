/* Whether a coordinator has enough of the job's agents to be sure that no other is running it. */
#pragma once

#include "launcher/core/roster.h"

struct quorum {
    const struct roster *roster;
    enum { TIE_NONE, TIE_ASKED, TIE_GRANTED } tie;
    int tie_requests;
    int64_t lost_ms;     /* since when it has not been held; 0 while it is */
    int64_t lacking_ms;  /* when it last was not held */
    int64_t in_touch_ms; /* when it last was held without counting silent nodes */
};

/* Only where ddlaunch might name another coordinator. */
bool quorum_is_needed(const struct policy *policy);

void quorum_init(struct quorum *quorum, const struct roster *roster, int64_t now_ms);
/* After every event. Returns a request for coordinator_actions.request_tie, or -1 for none. */
int quorum_count(struct quorum *quorum, int64_t now_ms, bool may_tie);
void quorum_grant_tie(struct quorum *quorum, int request);

bool quorum_is_held(const struct quorum *quorum);
/* Not held, and ddlaunch has had its time to settle a tie. */
bool quorum_is_outvoted(const struct quorum *quorum, int64_t now_ms);
/* The time to answer a ping with. A lease is renewed only up to when a majority was last in touch,
 * so a node that stays with a cut-off coordinator loses it even if no order to stop ever comes. */
int64_t quorum_limit_lease(const struct quorum *quorum, int64_t now_ms, int64_t ping_sent_ms);
/* An agent joins only once its ranks are gone. One that has not joined may be running the last
 * coordinator's attempt, until that one's leases have all run out. */
bool quorum_has_outwaited_predecessor(const struct quorum *quorum, int64_t now_ms);
