/* A job over ssh outlives its keeper, as when the workstation restarts. A new keeper can then reach
 * the agents that the record names, to watch the job or stop it. It starts no agents or attempts.
 */
#pragma once

#include "base/error.h"
#include "launcher/cli/viewer.h"

/* Does nothing if the job has ended, or was not one over ssh. */
int adopt_job(const char *folder, char **argv, enum viewer_role role, struct error *error);
