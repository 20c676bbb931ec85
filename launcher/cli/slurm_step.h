/* ddlaunch as a task of `srun ddlaunch ...`. The tasks make one job in torchrun's way, with a
 * command on each node. They start no srun of their own: as part of a step it would get the
 * preemption's first SIGTERM, and answer it by killing its tasks. */
#pragma once

#include "launcher/cli/settings.h"

bool slurm_step_is_ours(void);
/* A task that leaves its node to the first one there waits for that one, and exits. */
int slurm_step_settings(const struct flags *flags, struct launch *launch, struct error *error);
/* One of Slurm's variables; 0 if it is absent. */
int64_t slurm_variable(const char *name);
