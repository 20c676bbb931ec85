/* Tells preemption, the time limit, scancel and a crash apart, and requeues the job when that is
 * right. All but the last come as the same SIGTERM, so Slurm is asked: at a signal, shortly before
 * the time limit, and once more when the ranks are gone, since the user may have cancelled since.
 * Every call accepts NULL, which is the watch outside Slurm. */
#pragma once

#include "launcher/keeper/state.h"

struct slurm_watch *slurm_watch_create(struct keeper *keeper);
void slurm_watch_destroy(struct slurm_watch *watch);

/* Each message from an agent. */
void slurm_watch_hear(struct slurm_watch *watch, const struct site *site,
                      const struct channel_message *message);
/* A signal to ddlaunch. True if the watch will act on it. */
bool slurm_watch_takes_signal(struct slurm_watch *watch, int number);
/* Once the agents are done, until true. It may replace the keeper's verdict. */
bool slurm_watch_has_judged(struct slurm_watch *watch);
/* After the verdict has been told, until true. */
bool slurm_watch_is_done(struct slurm_watch *watch);
