/* Starts an attempt's ranks on this node, and sees every one of their processes to its end. */
#pragma once

#include "launcher/agent/input.h"
#include "launcher/agent/monitor.h"
#include "launcher/agent/output.h"
#include "launcher/agent/prepare.h"

struct ranks_handlers {
    void (*exited)(void *context, const struct rank_exit *exit);
    /* The attempt's processes are all gone. */
    void (*idle)(void *context);
    /* A process has outlasted SIGKILL, so the node is unfit for another attempt. */
    void (*stuck)(void *context, const char *text);
};

/* Handlers run from the event loop, never inside the calls below. */
struct ranks *ranks_create(const struct prepared *node, struct output *output, struct input *input,
                           struct monitor *monitor, const struct ranks_handlers *handlers,
                           void *context);
void ranks_destroy(struct ranks *ranks);

void ranks_start(struct ranks *ranks, const struct placement *placement);
/* For --dry-run: what ranks_start would do. The caller frees it. */
char *ranks_describe(const struct ranks *ranks, const struct placement *placement);
/* Sends each process group the signal, once, and SIGKILL after the job's shutdown timeout. */
void ranks_stop(struct ranks *ranks, int signal);
/* The same at the coordinator's order, which may have outrun Slurm's own SIGTERM to this node. */
void ranks_obey_stop(struct ranks *ranks, int signal);
/* The same, for ranks that have had SIGTERM from Slurm, as the agent has. */
void ranks_note_stop(struct ranks *ranks);
/* Whether the shutdown timeout gives way to Slurm's own. */
void ranks_set_patience(struct ranks *ranks, bool is_patient);
/* To the ranks alone, since their workers would die of it. */
void ranks_signal(struct ranks *ranks, int signal);
bool ranks_are_idle(const struct ranks *ranks);
