#include "launcher/core/hangs.h"

#include <string.h>
#include <sys/param.h>

enum {
    STOPPED_MS = 2 * VITALS_MS,
    IN_KERNEL_MS = 5 * VITALS_MS,
    STALE_MS = 4 * VITALS_MS,
    PLACES_SHOWN = 4,
};

struct trouble {
    enum warning_kind kind;
    struct rank_set ranks;
    int64_t lasted_ms;
    int64_t stalled_ms; /* the part of that in which they made no progress */
    struct buffer text;
};

static void trouble_free(struct trouble *trouble)
{
    rank_set_free(&trouble->ranks);
    buffer_free(&trouble->text);
}

static enum rank_state state_of(const struct scene_rank *rank)
{
    return rank->node->is_done ? RANK_EXITED : rank->vitals.state;
}

static struct trouble find_stuck(const struct scene *scene, enum rank_state state)
{
    struct trouble found = {.kind = WARNING_STUCK};
    for (int i = 0; i < scene->rank_count; i++) {
        const struct rank_vitals *rank = &scene->ranks[i].vitals;
        if (state_of(&scene->ranks[i]) != state ||
            rank->state_ms < (state == RANK_STOPPED ? STOPPED_MS : IN_KERNEL_MS))
            continue;
        rank_set_add(&found.ranks, i);
        found.lasted_ms = MAX(found.lasted_ms, rank->state_ms);
        found.stalled_ms = MAX(found.stalled_ms, MIN(rank->state_ms, rank->quiet_ms));
    }
    if (!found.ranks.count)
        return found;
    const char *process = scene->ranks[found.ranks.items[0]].vitals.process;
    scene_name(scene, &found.ranks, &found.text);
    buffer_printf(&found.text, " %s %s%s%s", found.ranks.count == 1 ? "is" : "are",
                  state == RANK_STOPPED ? "stopped, by a signal or a debugger"
                                        : "stuck in the kernel, perhaps on a disk or a driver",
                  *process ? ": " : "", process);
    return found;
}

/* What the live ranks have in common. */
struct census {
    bool tells_waits;
    int64_t last_step;
    int64_t fewest_collectives, most_collectives;
    int64_t quiet_ms; /* for which none of them has made progress */
};

static struct census take_census(const struct scene *scene)
{
    struct census census = {.fewest_collectives = INT64_MAX, .quiet_ms = INT64_MAX};
    for (const struct scene_rank *rank = scene->ranks; rank < scene->ranks + scene->rank_count;
         rank++) {
        const struct rank_vitals *vitals = &rank->vitals;
        if (state_of(rank) == RANK_EXITED)
            continue;
        census.tells_waits |= vitals->tells_waits;
        census.last_step = MAX(census.last_step, vitals->step);
        census.fewest_collectives = MIN(census.fewest_collectives, vitals->collectives);
        census.most_collectives = MAX(census.most_collectives, vitals->collectives);
        census.quiet_ms = MIN(census.quiet_ms, vitals->quiet_ms);
    }
    return census;
}

/* Where steps are all that is known, the ranks that have come furthest wait for the rest. */
static bool is_waiting(const struct scene_rank *rank, const struct census *census)
{
    const struct rank_vitals *vitals = &rank->vitals;
    return state_of(rank) == RANK_RUNNING &&
           (census->tells_waits ? vitals->is_waiting
                                : vitals->beats && vitals->step == census->last_step);
}

enum suspicion { CLEAR, HAS_EXITED, IS_BEHIND, IS_ELSEWHERE, IS_STUCK };

static enum suspicion suspect(const struct scene_rank *rank, const struct census *census,
                              int64_t waited_ms)
{
    const struct rank_vitals *vitals = &rank->vitals;
    if (state_of(rank) == RANK_EXITED)
        return census->tells_waits ? HAS_EXITED : CLEAR;
    if (2 * vitals->quiet_ms < waited_ms)
        return CLEAR;
    if (state_of(rank) != RANK_RUNNING && vitals->state_ms >= IN_KERNEL_MS)
        return IS_STUCK;
    if (!is_waiting(rank, census))
        return census->tells_waits || vitals->beats ? IS_ELSEWHERE : CLEAR;
    return vitals->collectives == census->fewest_collectives &&
                   vitals->collectives < census->most_collectives
               ? IS_BEHIND
               : CLEAR;
}

/* Ranks in the same place share a line. */
static void add_places(const struct scene *scene, const struct rank_set *ranks, struct buffer *text)
{
    const char *places[PLACES_SHOWN];
    struct rank_set sets[PLACES_SHOWN] = {0};
    int count = 0;
    for (int i = 0; i < ranks->count; i++) {
        const char *place = scene->ranks[ranks->items[i]].vitals.place;
        int at = 0;
        while (at < count && strcmp(places[at], place) != 0)
            at++;
        if (!*place || at == PLACES_SHOWN)
            continue;
        places[at] = place;
        count = MAX(count, at + 1);
        rank_set_add(&sets[at], ranks->items[i]);
    }
    for (int at = 0; at < count; at++) {
        if (sets[at].count == ranks->count) {
            buffer_printf(text, "; %s at %s", ranks->count == 1 ? "it is" : "they are", places[at]);
        } else {
            buffer_add_text(text, "; ");
            scene_name(scene, &sets[at], text);
            buffer_printf(text, " at %s", places[at]);
        }
        rank_set_free(&sets[at]);
    }
}

static void describe_wait(const struct scene *scene, const struct census *census,
                          enum suspicion suspicion, int waiters, struct trouble *found)
{
    struct buffer *text = &found->text;
    const char *has = found->ranks.count == 1 ? "has" : "have";
    const char *goal = !census->tells_waits           ? "the step"
                       : census->most_collectives < 1 ? "the rendezvous"
                                                      : "the collective";
    long long seconds = (found->lasted_ms + 500) / 1000;
    scene_name(scene, &found->ranks, text);
    if (suspicion == CLEAR && !census->tells_waits) {
        buffer_printf(text, " %s reported no step for %lld s", has, seconds);
    } else if (suspicion == CLEAR) {
        buffer_printf(text,
                      " %s waited at %s for %lld s, and no rank is missing: suspect the network, "
                      "a GPU, or calls that do not match",
                      has, goal, seconds);
    } else {
        if (suspicion == HAS_EXITED)
            buffer_printf(text, " %s exited without reaching %s", has, goal);
        else
            buffer_printf(text, " %s not reached %s", has, goal);
        buffer_printf(text, " where %d other%s waited for %lld s", waiters,
                      waiters == 1 ? " has" : "s have", seconds);
    }
    if (suspicion != HAS_EXITED)
        add_places(scene, &found->ranks, text);
}

static struct trouble find_awaited(const struct scene *scene, int64_t least_ms)
{
    struct trouble found = {.kind = WARNING_HANG};
    struct census census = take_census(scene);
    int waiters = 0;
    for (int i = 0; i < scene->rank_count; i++)
        if (is_waiting(&scene->ranks[i], &census)) {
            waiters++;
            found.lasted_ms = MAX(found.lasted_ms, scene->ranks[i].vitals.quiet_ms);
        }
    if (found.lasted_ms < least_ms)
        return found;
    enum suspicion worst = CLEAR;
    for (int i = 0; i < scene->rank_count; i++)
        worst = MAX(worst, suspect(&scene->ranks[i], &census, found.lasted_ms));
    /* Ranks that wait for a group that is getting on are in no trouble. */
    if (worst < IS_ELSEWHERE && 2 * census.quiet_ms < found.lasted_ms)
        return found;
    for (int i = 0; i < scene->rank_count; i++) {
        const struct scene_rank *rank = &scene->ranks[i];
        if (worst ? suspect(rank, &census, found.lasted_ms) == worst : is_waiting(rank, &census))
            rank_set_add(&found.ranks, i);
    }
    found.stalled_ms = found.lasted_ms;
    describe_wait(scene, &census, worst, waiters - (worst == IS_BEHIND ? found.ranks.count : 0),
                  &found);
    return found;
}

static void follow(struct episode *episode, const struct scene *scene, struct trouble *trouble,
                   int64_t notice_ms)
{
    bool is_same = rank_set_equal(&episode->ranks, &trouble->ranks);
    bool is_due = trouble->ranks.count && trouble->lasted_ms >= notice_ms;
    if (episode->is_open && !is_due)
        scene_all_clear(scene, trouble->kind, &episode->ranks, "going on again");
    episode->is_open &= is_due;
    if (is_due &&
        (!is_same || (!episode->is_open && trouble->lasted_ms > 2 * episode->longest_ms))) {
        scene_warn(scene, trouble->kind, &trouble->ranks, &trouble->text);
        rank_set_free(&episode->ranks);
        *episode = (struct episode){.ranks = trouble->ranks, .is_open = true};
        trouble->ranks = (struct rank_set){0};
    }
    if (episode->is_open)
        episode->longest_ms = trouble->lasted_ms;
}

static bool has_fresh_news(const struct scene *scene, int64_t now_ms)
{
    for (const struct scene_node *node = scene->nodes; node < scene->nodes + scene->node_count;
         node++)
        if (!node->is_done && (!node->vitals.rank_count || now_ms - node->heard_ms > STALE_MS))
            return false;
    return true;
}

void hangs_judge(struct hangs *hangs, const struct scene *scene, const struct policy *policy,
                 int64_t now_ms, struct verdict *verdict)
{
    /* A silent host is the coordinator's business, and its peers are not to be blamed for it. */
    if (!has_fresh_news(scene, now_ms))
        return;
    int64_t timeout_ms = policy->hang_timeout_ms ? policy->hang_timeout_ms : INT64_MAX;
    struct trouble troubles[] = {find_stuck(scene, RANK_STOPPED), find_stuck(scene, RANK_IN_KERNEL),
                                 find_awaited(scene, MIN(policy->hang_notice_ms, timeout_ms))};
    struct episode *episodes[] = {&hangs->stopped, &hangs->in_kernel, &hangs->awaited};
    bool has_ended = false;
    for (size_t i = 0; i < COUNT_OF(troubles); i++) {
        struct trouble *trouble = &troubles[i];
        if (!has_ended && trouble->ranks.count && trouble->stalled_ms >= timeout_ms) {
            has_ended = true;
            buffer_add_text(&trouble->text, " (--hang-timeout)");
            verdict_add_hang(verdict, now_ms - trouble->stalled_ms,
                             scene->ranks[trouble->ranks.items[0]].node->number,
                             trouble->text.data);
            scene->say(
                scene->context,
                &(struct warning){trouble->kind, false, trouble->ranks.items, trouble->ranks.count},
                trouble->text.data);
        } else if (!has_ended) {
            follow(episodes[i], scene, trouble,
                   trouble->kind == WARNING_HANG ? policy->hang_notice_ms : 0);
        }
        trouble_free(trouble);
    }
}

void hangs_free(struct hangs *hangs)
{
    rank_set_free(&hangs->stopped.ranks);
    rank_set_free(&hangs->in_kernel.ranks);
    rank_set_free(&hangs->awaited.ranks);
    *hangs = (struct hangs){0};
}
