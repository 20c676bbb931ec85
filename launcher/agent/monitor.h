/* Gathers this node's vitals while ranks run: from their heartbeat pipes, /proc, nvidia-smi and
 * NCCL. The coordinator judges them, and ddlaunch shows them. */
#pragma once

#include "launcher/agent/prepare.h"

/* For the link: without what it must not carry. */
typedef void monitor_cb(void *context, const struct vitals *vitals);

struct monitor *monitor_create(const struct prepared *node, monitor_cb *callback, void *context);
/* Accepts NULL. */
void monitor_destroy(struct monitor *monitor);

void monitor_begin_attempt(struct monitor *monitor, const struct placement *placement);
/* Adds the variables through which a rank reports. */
void monitor_add_env(const struct monitor *monitor, int local_rank, struct strv *env);
/* `pid` is 0 once the rank has exited. */
void monitor_set_pid(struct monitor *monitor, int local_rank, pid_t pid);
/* May be repeated. */
void monitor_end_attempt(struct monitor *monitor);
/* Gives ddlaunch a CONTROL_WARNING, and adds what the link could not carry of this node's ranks. */
void monitor_pass_on(const struct monitor *monitor, const struct control *message);
