/* The processes of this node's ranks, as /proc shows them. Nothing here can block on one of them.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "rendezvous/vitals.h"

struct process_sample {
    pid_t pid;
    int owner; /* the place of its session's leader in the list that was given */
    char name[16];
    enum rank_state state;
    int64_t switches;
    int64_t unchanged_ms; /* for which it has been in this state without running */
};

/* A zeroed set is empty. */
struct processes {
    struct process_sample *items; /* by pid */
    size_t count;
};

/* Finds the members of the leaders' sessions. A leader of 0 has none. */
void processes_update(struct processes *processes, const pid_t *leaders, int leader_count,
                      int64_t elapsed_ms);
const struct process_sample *processes_find(const struct processes *processes, pid_t pid);
/* Of one owner's processes, the one that has been stopped or stuck the longest; or NULL. */
const struct process_sample *processes_most_stuck(const struct processes *processes, int owner);
/* As in "process 12 (python), in nfs_wait". */
const char *processes_describe(const struct process_sample *process, struct arena *arena);
void processes_free(struct processes *processes);
