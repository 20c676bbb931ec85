/* The keeper starts a job's agents and watches them to the end. It is a process apart from the
 * ddlaunch that the user sees, which is only its first viewer: so it can stop the job when that is
 * killed, and carry on when that is detached. */
#pragma once

#include "launcher/keeper/launch.h"
#include "launcher/keeper/record.h"

/* Takes over the socket to the first viewer. Where `record` is NULL, `record_failure` may say why.
 */
void keeper_run(const struct launch *launch, int viewer_fd, struct record *record,
                const char *record_failure);
