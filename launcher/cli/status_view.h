/* `ddlaunch status JOB` for people. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* `job` is from status_read. */
void status_view_print(const json_t *job);
/* Shows the job anew each second until it ends. */
int status_view_watch(const char *folder, struct error *error);
