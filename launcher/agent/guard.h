/* The guard is the agent's parent, and the part of it that cannot block. It kills all that is left
 * when the agent dies, and kills the agent too if that is frozen past its lease. */
#pragma once

#include <signal.h>
#include <stdint.h>

/* The signal that tells the agent of its guard's death. */
#define GUARD_DIED_SIGNAL SIGRTMIN

/* Runs `agent` in a child, and returns its exit status. `argv` is main's, and is overwritten. */
int guard_run(int (*agent)(void), char **argv);
/* From the agent: it must call again before this time, on clock_now_ms. 0 means no deadline. */
void guard_set_deadline(int64_t deadline_ms);
