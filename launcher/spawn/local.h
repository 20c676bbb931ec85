/* Starts an agent as a child of this process. */
#pragma once

#include "launcher/spawn/agent_start.h"

/* `argv` is the agent, or a command that runs it with its streams passed through. A NULL `env` is
 * this process's. The handlers are used as for ssh, and the start is freed after `ended`. */
struct local_start *local_start(struct children *children, char *const *argv, char *const *env,
                                const struct agent_start_handlers *handlers, void *context,
                                struct error *error);
void local_start_signal(const struct local_start *start, int number);
void local_start_cancel(struct local_start *start);
