#include "launcher/core/quorum.h"

enum { TIE_WAIT_MS = 1000, TAKEOVER_SLACK_MS = SILENT_MS + AGENT_SLACK_MS + 1000 };

bool quorum_is_needed(const struct policy *policy)
{
    return policy->has_one_launcher && policy_allows_restarts(policy);
}

void quorum_init(struct quorum *quorum, const struct roster *roster, int64_t now_ms)
{
    *quorum = (struct quorum){.roster = roster, .lacking_ms = now_ms, .in_touch_ms = now_ms};
}

static bool is_enough(const struct quorum *quorum, int agents)
{
    const struct policy *policy = quorum->roster->policy;
    return !quorum_is_needed(policy) || 2 * agents + (quorum->tie == TIE_GRANTED) > policy->roster;
}

bool quorum_is_held(const struct quorum *quorum)
{
    return is_enough(quorum, quorum->roster->joined);
}

int quorum_count(struct quorum *quorum, int64_t now_ms, bool may_tie)
{
    const struct roster *roster = quorum->roster;
    bool is_tie =
        may_tie && quorum_is_needed(roster->policy) && 2 * roster->joined == roster->policy->roster;
    int request = -1;
    if (is_tie != (quorum->tie != TIE_NONE)) {
        quorum->tie = is_tie ? TIE_ASKED : TIE_NONE;
        request = is_tie ? ++quorum->tie_requests : 0;
    }
    if (quorum_is_held(quorum)) {
        quorum->lost_ms = 0;
    } else {
        quorum->lacking_ms = now_ms;
        quorum->lost_ms = quorum->lost_ms ? quorum->lost_ms : now_ms;
    }
    if (is_enough(quorum, roster->joined - roster->silent))
        quorum->in_touch_ms = now_ms;
    return request;
}

void quorum_grant_tie(struct quorum *quorum, int request)
{
    if (quorum->tie == TIE_ASKED && request == quorum->tie_requests)
        quorum->tie = TIE_GRANTED;
}

bool quorum_is_outvoted(const struct quorum *quorum, int64_t now_ms)
{
    return quorum->lost_ms && now_ms - quorum->lost_ms >= TIE_WAIT_MS;
}

int64_t quorum_limit_lease(const struct quorum *quorum, int64_t now_ms, int64_t ping_sent_ms)
{
    int64_t stale_ms = now_ms - quorum->in_touch_ms;
    return ping_sent_ms > stale_ms ? ping_sent_ms - stale_ms : 1;
}

bool quorum_has_outwaited_predecessor(const struct quorum *quorum, int64_t now_ms)
{
    return !quorum->roster->absent ||
           now_ms - quorum->lacking_ms >=
               quorum->roster->policy->node_timeout_ms + TAKEOVER_SLACK_MS;
}
