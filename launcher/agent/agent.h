/* The agent's life: take a job from ddlaunch, prepare the node, obey the coordinator, and report.
 */
#pragma once

#include <signal.h>

/* The signal that tells the agent of its guard's death. */
#define AGENT_GUARD_DIED SIGRTMIN

/* Returns the exit status. */
int agent_run(void);
