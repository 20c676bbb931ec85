#include "base/clock.h"

#include <time.h>

double clock_now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int64_t clock_now_ms(void)
{
    return (int64_t)(clock_now_seconds() * 1000);
}

struct timeval clock_timeval(int64_t duration_ms)
{
    if (duration_ms < 0)
        duration_ms = 0;
    return (struct timeval){.tv_sec = duration_ms / 1000, .tv_usec = duration_ms % 1000 * 1000};
}
