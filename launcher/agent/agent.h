/* The agent's life: take a job from ddlaunch, prepare the node, obey the coordinator, and report.
 */
#pragma once

/* Returns the exit status. */
int agent_run(void);
