/* One login to a jump host, shared by the hosts behind it: an ssh master of our own, which dies
 * with this process. Without it each host is one more login there, with its prompts and its place
 * among sshd's MaxStartups. */
#pragma once

#include <sys/queue.h>

#include "launcher/spawn/plan.h"
#include "launcher/spawn/prompts.h"

/* A zeroed list, with these filled in, is empty. */
struct hops {
    struct children *children;
    const struct prompts *prompts;
    const struct config_file *config;
    const struct local_user *local;
    LIST_HEAD(, hop) items;
};

/* After every hop has been left. */
void hops_free(struct hops *hops);

/* NULL if the host has no jump host, or its sharing is best left to ssh. */
struct hop *hop_join(struct hops *hops, const struct destination *destination);
/* After `has_failed`, hosts that come later get a new login. Accepts NULL. */
void hop_leave(struct hop *hop, bool has_failed);

enum hop_state { HOP_LOGGING_IN, HOP_OPEN, HOP_CLOSED };

enum hop_state hop_state(const struct hop *hop);
/* What its ssh said at the login, such as a warning about the key; "" after the first call. The
 * caller frees it. */
char *hop_take_words(struct hop *hop);
/* The option that sends an ssh through an open hop. Where that fails, it looks like a drop. */
char *hop_option(const struct hop *hop);
