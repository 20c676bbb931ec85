/* How much more memory this process may use: the machine's, or less inside a cgroup. */
#pragma once

#include <stddef.h>

/* `root` is "" but in tests, where it holds stand-ins for /proc and /sys. */
size_t free_memory_bytes(const char *root);
