/* What the keeper's files share. */
#pragma once

#include "launcher/core/election.h"
#include "launcher/keeper/board.h"
#include "launcher/keeper/console.h"
#include "launcher/keeper/notices.h"
#include "launcher/keeper/site.h"

struct keeper {
    const struct launch *launch;
    struct event_base *base;
    struct record *record;
    struct viewers *viewers;
    struct notices *notices;
    struct console *console;
    struct board *board;
    struct site_setting setting;
    struct site *sites;
    size_t count;
    struct timer *check;
    struct snapshot snapshot;
    struct results *results;
    struct slurm_watch *slurm; /* NULL outside Slurm */
    struct folded images;

    /* crew.c */
    bool is_dialled, coordinator_lives;
    struct policy policy; /* with the roster that did start */
    struct site **roster;
    struct election election;
    struct succession succession; /* what the next coordinator must know */
    struct dial coordinator;
    struct arena coordinator_arena;
    struct folded failures;
    int64_t failed_ms, leaderless_ms;

    /* ending.c */
    struct channel_message stop; /* its text is set once we have asked for a stop */
    char *verdict;
    int exit_code;
    int64_t doomed_ms; /* when the job became sure to end, or later news of a site came */
    int64_t stopped_ms, forced_ms, finished_ms;
    bool is_over, may_run_on, said_unreachable, told_viewers;

    /* summary.c */
    int64_t started_ms, lost_ms;
    int warning_count, failure_count;
    struct strv causes;

    /* attempts.c */
    struct site *rank0;
    int ranks_started;
    bool input_has_ended, has_detached;
    char **plans;
};

/* crew.c: which agents make the job, who coordinates them, and what happens when one is lost. */
void crew_prepared(struct keeper *keeper, struct site *site);
void crew_reattached(struct keeper *keeper, struct site *site);
void crew_membership(struct keeper *keeper, struct site *site,
                     const struct channel_message *message);
void crew_tie(struct keeper *keeper, struct site *site, const struct channel_message *message);
void crew_lost(struct keeper *keeper, struct site *site, const char *why, bool may_return);
void crew_check(struct keeper *keeper);
void crew_free(struct keeper *keeper);

/* ending.c: stopping the job, and knowing when it is over. */
void ending_stop(struct keeper *keeper, int signal, int exit_code, const char *text);
void ending_signal(struct keeper *keeper, int number);
void ending_verdict(struct keeper *keeper, int exit_code, const char *text);
/* The job will end, whatever happens now. */
void ending_doom(struct keeper *keeper);
void ending_check(struct keeper *keeper);

/* results.c: --pull, once the job is over. */
void results_start(struct keeper *keeper);
/* Whether there is no more to wait for. A failure changes a verdict of success. */
bool results_check(struct keeper *keeper);

/* attempts.c: following the ranks. */
void attempts_started(struct keeper *keeper, struct site *site,
                      const struct channel_message *message);
void attempts_input(struct keeper *keeper, struct blob bytes);
void attempts_ask_for_input(struct keeper *keeper);

/* summary.c: what went wrong on the way. `report` may hold a line that gives a first cause. */
void summary_note(struct keeper *keeper, const char *report);
void summary_warn(struct keeper *keeper, const struct channel_message *message);
void summary_finish(struct keeper *keeper);
