/* What one client's queries mean. Requests come in and replies go out as bytes, with no socket. */
#pragma once

#include <event2/buffer.h>

#include "rendezvous/store_keys.h"

struct store_session {
    struct store_keys *keys;
    struct evbuffer *replies;
    /* Another client's query ended this one's wait, so `replies` has grown. */
    void (*on_wake)(struct store_session *session);

    size_t reply_charge_bytes;
    struct store_waiter *waiters; /* of the pending WAIT or BARRIER, or NULL */
    size_t waiter_count, missing_count;
};

/* `request` passed store_request_scan. After a failure the client must be dropped, since the
 * protocol has no error reply. */
int store_session_execute(struct store_session *session, struct store_bytes request,
                          struct error *error);
/* To be called whenever `replies` has become empty. */
void store_session_replies_sent(struct store_session *session);
void store_session_cancel_wait(struct store_session *session);
/* Fails, saying that the store's memory is used up. */
int store_session_refuse_full(const struct store_session *session, struct error *error);
