/* Forks a keeper for a launch, and is its first viewer. */
#pragma once

#include "launcher/cli/viewer.h"
#include "launcher/keeper/launch.h"

/* `argv` is main's, which the keeper overwrites with its own name. Returns the job's exit status.
 */
int run_job(struct launch *launch, char **argv, enum viewer_role role, struct error *error);
