/* Tells ddlaunch how a rank is doing. There is nothing to link. Each call takes a few microseconds,
 * never blocks, and does nothing outside a ddlaunch job. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static inline void ddheartbeat_send(const char *line, int length)
{
    int saved_errno = errno;
    const char *path = getenv("DDLAUNCH_HEARTBEAT");
    /* As a reader of the pipe too, we cannot get SIGPIPE. */
    int fd = path ? open(path, O_RDWR | O_NONBLOCK | O_APPEND) : -1;
    if (fd >= 0) {
        ssize_t written = write(fd, line, (size_t)length);
        (void)written;
        close(fd);
    }
    errno = saved_errno;
}

/* Once a step. `busy_seconds` is the time that this rank spent on its own `work`, in tokens or any
 * unit that all ranks share, before it had to wait for the others. Pass 0 for what you lack. */
static inline void ddheartbeat(long long step, double busy_seconds, long long work)
{
    char line[96];
    ddheartbeat_send(line, snprintf(line, sizeof line, "step=%lld busy_us=%lld work=%lld\n", step,
                                    (long long)(busy_seconds * 1e6), work));
}

/* Optional: with 1 before each call that waits for other ranks, and with 0 after it. */
static inline void ddheartbeat_waiting(int is_waiting)
{
    ddheartbeat_send(is_waiting ? "waiting=1\n" : "waiting=0\n", sizeof "waiting=1\n" - 1);
}
