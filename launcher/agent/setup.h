/* Runs the user's --setup command in a login shell, and takes over the environment that it leaves.
 */
#pragma once

#include "base/strv.h"
#include "launcher/os/capture.h"

#define SETUP_REPORT_FLAG "--report-environment"

/* `failure` is NULL if `env` has been replaced. */
typedef void setup_cb(void *context, const char *failure);

/* The callback runs once, perhaps inside this call. `env` must last until then. */
void setup_run(struct children *children, const char *command, struct strv *env, setup_cb *callback,
               void *context);
/* The shell ends by running the agent with the flag above, and this is its main. */
int setup_report(void);
