/* An agent's place in the job: finding the coordinator or being it, staying joined, and starting
 * over as a new node after losing it. */
#pragma once

#include "launcher/agent/prepare.h"

struct membership_handlers {
    /* START, STOP or WARNING. */
    void (*order)(void *context, const struct control *message);
    /* The right to run ranks is gone. Kill them, and then call membership_rejoin. */
    void (*lost)(void *context);
    /* CHANNEL_ENDED with the coordinator's verdict, or CHANNEL_FAILED. */
    void (*ended)(void *context, enum channel_type type, int code, const char *text);
};

/* Opens the node's port, and fills it in in `node->info`. */
struct membership *membership_create(struct prepared *node,
                                     const struct membership_handlers *handlers, void *context,
                                     struct error *error);
void membership_destroy(struct membership *membership);

/* How other agents can reach this one. */
struct dial membership_whereabouts(const struct membership *membership, struct arena *arena);
void membership_dial(struct membership *membership, const struct channel_message *message);
void membership_rejoin(struct membership *membership);
void membership_grant_tie(struct membership *membership, int request);

/* Says it now, and again on each new link until the next round begins. */
void membership_report(struct membership *membership, const struct control *message);
/* The same, for as long as the agent lives. */
void membership_announce(struct membership *membership, const struct control *message);
/* Says it now, if there is a link, and never again. */
void membership_tell(struct membership *membership, struct control message);
/* Joined, and answered of late. */
bool membership_is_live(const struct membership *membership);
void membership_hang_up(struct membership *membership);
/* Whether this node coordinates agents that may not have heard the end. */
bool membership_is_needed(const struct membership *membership);
