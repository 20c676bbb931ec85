/* What this process may use of the machine, inside its cgroups (v1 or v2). `root` is "" but in
 * tests, where it holds stand-ins for /proc and /sys. */
#pragma once

#include <stddef.h>

size_t host_free_bytes(const char *root);
/* The CPU quota in cores, rounded up; SIZE_MAX without one. */
size_t host_quota_cores(const char *root);
