/* One command over libssh, as the body of a forked child: libssh blocks on names and on ssh-agent.
 * The child's standard descriptors are the command's, and its exit status is too. It never asks
 * anything: whatever needs a person, or is not plainly right, is handed over to ssh. The parent
 * keeps the deadline. */
#pragma once

#include <stdint.h>

#include "launcher/spawn/plan.h"

/* What the child writes to descriptor 3: DIRECT_STARTED or not, then at most one of the others,
 * followed by the cause. */
enum direct_report {
    DIRECT_STARTED = 'S',   /* logged in; from here on the command may have run */
    DIRECT_HAND_OVER = 'H', /* ssh should try */
    DIRECT_DROPPED = 'D',   /* the server hung up unasked, as it does under MaxStartups */
    DIRECT_FAILED = 'F',
    DIRECT_SIGNALLED = 'K', /* the exit status is 128 + the signal */
};

struct direct_request {
    const struct plan *plan;
    const char *command;
    int64_t connect_timeout_ms;
};

/* Before a fork: does once the set-up of libcrypto that each child would repeat. */
void direct_prepare(void);
/* For process_fork; takes a struct direct_request. */
int direct_run(void *request);
