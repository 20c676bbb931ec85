/* The agent's link to the coordinator, and the lease that it carries.
 *
 * After a long blip TCP would wait many seconds more before trying again, so a link that has gone
 * quiet is raced against fresh ones, to every address, and the first to answer takes over. */
#pragma once

#include "launcher/core/lease.h"
#include "rendezvous/link.h"

struct uplink_target {
    const struct address *addresses;
    int address_count, port;
    struct secret secret;
    int64_t node_timeout_ms;
    bool is_own; /* the coordinator is in this process, and cannot be lost */
};

struct uplink_handlers {
    /* There is a new link, and nothing has been said on it. */
    void (*connected)(void *context);
    void (*message)(void *context, const struct control *message);
    /* Ten times a second. */
    void (*tick)(void *context);
};

/* The addresses are copied. */
struct uplink *uplink_create(struct event_base *base, const struct uplink_target *target,
                             const struct uplink_handlers *handlers, void *context);
/* Accepts NULL, and may be called from a handler. */
void uplink_destroy(struct uplink *uplink);

/* Dropped if there is no link. */
void uplink_send(struct uplink *uplink, const struct control *message);
/* Hangs up for good, and lets the lease run out. */
void uplink_abandon(struct uplink *uplink);

const struct lease *uplink_lease(const struct uplink *uplink);
bool uplink_has_expired(const struct uplink *uplink);
int64_t uplink_silence_ms(const struct uplink *uplink);
/* Why dialling has failed so far, as an errno; see link_handlers.failed. */
int uplink_dial_failure(const struct uplink *uplink);
