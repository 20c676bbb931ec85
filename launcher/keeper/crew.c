#include <signal.h>
#include <stdlib.h>

#include "base/clock.h"
#include "launcher/keeper/state.h"

enum {
    FOLD_FAILURES_MS =
        2000, /* after one host has failed to start, for others to fail the same way */
    RETURN_MS = 100,
    RETRY_MS = 5000,
};

static void send_dial(struct keeper *keeper, struct site *site, bool is_late)
{
    struct channel_message message = {.type = CHANNEL_DIAL, .dial = keeper->coordinator};
    if (keeper->policy.has_one_launcher) {
        message.dial.index = site->index;
        message.dial.roster = keeper->policy.roster;
        message.dial.is_late = is_late;
        /* A new agent on the coordinator's host waits to be named like any other. */
        if (site->index == keeper->election.coordinator && keeper->coordinator_lives) {
            site->has_coordinated = true;
            message.dial.role = DIAL_SELF;
            message.dial.port = keeper->launch->rendezvous.port;
        }
    }
    site_send(site, &message);
}

static void name_coordinator(struct keeper *keeper, const struct dial *where)
{
    struct channel_message message = {.type = CHANNEL_DIAL, .dial = *where};
    arena_free(&keeper->coordinator_arena);
    keeper->coordinator = channel_copy(&message, &keeper->coordinator_arena).dial;
    keeper->coordinator.succession = keeper->succession;
    keeper->coordinator_lives = true;
    for (size_t i = 0; i < keeper->count; i++)
        if (keeper->sites[i].state == SITE_READY)
            send_dial(keeper, &keeper->sites[i], keeper->is_dialled);
    keeper->is_dialled = true;
}

static void stop_for_failures(struct keeper *keeper)
{
    char *text = folded_take(&keeper->failures);
    ending_stop(keeper, SIGTERM, EXIT_OWN_FAILURE, text);
    free(text);
}

static void compare_images(struct keeper *keeper)
{
    bool differ = keeper->images.count > 1;
    char *builds = folded_take(&keeper->images);
    if (differ)
        notices_say(keeper->notices,
                    "WARNING: the image %s differs between nodes; `docker pull` it on each, or "
                    "name it by digest\n%s",
                    keeper->launch->job.image, builds);
    free(builds);
}

static void form_roster(struct keeper *keeper)
{
    int count = 0, first = -1;
    keeper->roster = xcalloc(keeper->count, sizeof *keeper->roster);
    for (struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++) {
        if (site->state != SITE_READY)
            continue;
        if (first < 0 && !site->host->spare)
            first = count;
        site->index = count;
        keeper->roster[count++] = site;
    }
    election_init(&keeper->election, count);
    keeper->election.coordinator = first < 0 ? 0 : first;
    notices_flush(keeper->notices); /* of the preparation, before any rank's output */
    char *failures = folded_take(&keeper->failures);
    if (*failures)
        notices_say(keeper->notices, "%s\ngoing on with the other hosts", failures);
    free(failures);
    compare_images(keeper);
    if (keeper->policy.has_one_launcher)
        keeper->policy.roster = count;
    name_coordinator(keeper, keeper->policy.has_one_launcher
                                 ? &keeper->roster[keeper->election.coordinator]->whereabouts
                                 : &keeper->launch->rendezvous);
}

static void check_start(struct keeper *keeper)
{
    int needed = keeper->policy.has_one_launcher ? keeper->policy.min_nodes : 1;
    int ready = 0, preparing = 0;
    for (size_t i = 0; i < keeper->count; i++) {
        ready += keeper->sites[i].state == SITE_READY;
        preparing += keeper->sites[i].state == SITE_PREPARING;
    }
    if (!preparing && ready >= needed)
        form_roster(keeper);
    else if (ready + preparing < needed &&
             (!preparing || clock_now_ms() - keeper->failed_ms >= FOLD_FAILURES_MS))
        stop_for_failures(keeper);
}

static void take_over(struct keeper *keeper)
{
    struct succession *succession = &keeper->succession;
    const struct site *heir = keeper->roster[keeper->election.coordinator];
    char *cause =
        xasprintf("first cause: %s, which coordinated the job, was lost", keeper->coordinator.host);
    bool is_free = policy_is_flexible(&keeper->policy);
    if (!is_free && succession->restarts_used >= keeper->policy.max_restarts) {
        ending_stop(keeper, SIGTERM, EXIT_OWN_FAILURE, cause);
    } else {
        succession->restarts_used += !is_free;
        succession->epoch = keeper->election.epoch;
        summary_note(keeper, cause);
        notices_say(keeper->notices, "%s\n%s takes over", cause, heir->host->name);
        name_coordinator(keeper, &heir->whereabouts);
    }
    free(cause);
}

/* With agents in reach but no coordinator, only a majority can help, and it may never come. */
static void check_leadership(struct keeper *keeper)
{
    int64_t now_ms = clock_now_ms();
    bool has_leader = false;
    for (int i = 0; i < keeper->policy.roster; i++) {
        struct site *site = keeper->roster[i];
        bool counts = site->state == SITE_READY && site_is_in_touch(site);
        election_set_standing(&keeper->election, i, counts ? site->standing : STANDING_UNKNOWN);
        has_leader |= counts && site->standing == STANDING_JOINED;
    }
    if (has_leader || !keeper->election.orphans)
        keeper->leaderless_ms = now_ms;
    if (election_run(&keeper->election, now_ms)) {
        for (int i = 0; i < keeper->policy.roster; i++)
            keeper->roster[i]->standing = STANDING_UNKNOWN;
        take_over(keeper);
    } else if (now_ms - keeper->leaderless_ms >= keeper->policy.join_timeout_ms) {
        ending_stop(keeper, SIGTERM, EXIT_OWN_FAILURE,
                    "first cause: the coordinator was lost, and too few hosts came back to be sure "
                    "that the job is not running elsewhere");
    }
}

static void check_adopted(struct keeper *keeper)
{
    for (size_t i = 0; i < keeper->count; i++)
        if (keeper->sites[i].state != SITE_DONE)
            return;
    ending_doom(keeper);
}

void crew_check(struct keeper *keeper)
{
    if (keeper->doomed_ms)
        return;
    if (keeper->launch->adopted_from)
        check_adopted(keeper);
    else if (!keeper->is_dialled)
        check_start(keeper);
    else if (keeper->policy.has_one_launcher && policy_allows_restarts(&keeper->policy))
        check_leadership(keeper);
}

void crew_prepared(struct keeper *keeper, struct site *site)
{
    if (keeper->is_dialled)
        send_dial(keeper, site, true);
}

void crew_reattached(struct keeper *keeper, struct site *site)
{
    if (keeper->is_dialled)
        send_dial(keeper, site, keeper->succession.attempts > 0 || keeper->election.epoch > 0);
}

void crew_membership(struct keeper *keeper, struct site *site,
                     const struct channel_message *message)
{
    if (message->number)
        site->epoch = message->dial.succession.epoch;
    if (message->dial.succession.epoch == keeper->election.epoch)
        site->standing = message->number ? STANDING_JOINED : STANDING_ORPHAN;
}

void crew_tie(struct keeper *keeper, struct site *site, const struct channel_message *message)
{
    if (election_request_tie(&keeper->election, message->dial.succession.epoch, message->number))
        site_send(site, &(struct channel_message){.type = CHANNEL_TIE, .number = message->number});
}

void crew_lost(struct keeper *keeper, struct site *site, const char *why, bool may_return)
{
    bool had_joined = site->epoch >= 0;
    site->standing = STANDING_UNKNOWN;
    if (!keeper->is_dialled || keeper->doomed_ms || !keeper->policy.has_one_launcher ||
        !policy_allows_restarts(&keeper->policy)) {
        folded_add(&keeper->failures, site->host->name, why);
        if (!keeper->failed_ms)
            keeper->failed_ms = clock_now_ms();
        /* The coordinator judges those that joined it. For any other it would only wait. */
        if (keeper->is_dialled && had_joined)
            ending_doom(keeper);
        else if (keeper->is_dialled && !keeper->doomed_ms)
            stop_for_failures(keeper);
        return;
    }
    if (!had_joined && !keeper->succession.attempts && !policy_is_flexible(&keeper->policy)) {
        folded_add(&keeper->failures, site->host->name, why);
        stop_for_failures(keeper);
        return;
    }
    if (had_joined || !site->said_failure)
        notices_say_of(keeper->notices, site->host->name, why);
    site->said_failure = !had_joined;
    election_bury(&keeper->election, site->index);
    keeper->coordinator_lives &= site->index != keeper->election.coordinator;
    if (may_return)
        site_start(site, had_joined ? RETURN_MS : RETRY_MS);
}

void crew_free(struct keeper *keeper)
{
    free(folded_take(&keeper->failures));
    election_free(&keeper->election);
    arena_free(&keeper->coordinator_arena);
    free(keeper->roster);
}
