/* A job over ssh outlives its keeper, as when the workstation restarts. A new keeper can then reach
 * the agents that the record names, to watch the job or stop it. It starts no agents or attempts.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "launcher/cli/viewer.h"

/* Whether the record is of a job over ssh with no end. */
bool adopt_may_run_on(const char *folder);
/* Does nothing if the job has ended, or was not one over ssh. */
int adopt_job(const char *folder, char **argv, enum viewer_role role, struct error *error);
