/* Tells the kernel's out-of-memory kill from any other SIGKILL. */
#pragma once

#include <stdint.h>

/* Such kills so far in this process's memory cgroup (v1 or v2), which its children share.
 * -1 if that cannot be read. */
int64_t oom_kill_count(void);
