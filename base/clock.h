/* Time for deadlines and measurements. It never jumps, and it runs on while the machine sleeps. */
#pragma once

#include <stdint.h>
#include <sys/time.h>

int64_t clock_now_ms(void);
double clock_now_seconds(void);
struct timeval clock_timeval(int64_t duration_ms);
