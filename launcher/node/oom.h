/* Tells the kernel's out-of-memory kill from any other SIGKILL. */
#pragma once

#include <stdint.h>

/* Such kills so far in this process's memory cgroup (v1 or v2), which its children share.
 * With no such group, those of the machine; -1 if neither can be read. */
int64_t oom_kill_count(void);
/* The same, with /proc and /sys under `root`. */
int64_t oom_kill_count_under(const char *root);
