/* `ulimit -v` and `ulimit -d`. They count addresses, used or not, so a process meets them long
 * before it has that much memory. */
#pragma once

#include <stddef.h>

struct ulimit {
    const char *name; /* NULL where there is none */
    size_t bytes, used_bytes;
};

/* The one with less room left. */
struct ulimit ulimit_tightest(void);
/* Under a limit, keeps malloc to the arenas that ulimit_thread_bytes counts. Call it before the
 * threads start. */
void ulimit_bound_arenas(int threads);
/* The addresses that so many OpenMP threads take, with the few that save and communicate. */
size_t ulimit_thread_bytes(int threads);
/* For work that comes before the plan: one, if so many would leave too little to get that far. */
int ulimit_spare_threads(int wanted);
