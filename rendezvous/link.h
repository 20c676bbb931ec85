/* The authenticated, encrypted connection that carries control messages.
 *
 * Each side sends "ddlink", a zero, the version and a fresh X25519 key. The session keys are the
 * exchange's, hashed under the job's secret. Every later frame is a secretbox whose nonce counts
 * the frames. The dialler's first is empty and proves that it holds the secret; only then does the
 * other side prove the same. */
#pragma once

#include <event2/event.h>

#include "rendezvous/control.h"

/* The length of the first frame, and so the first byte that a dialler sends. */
enum { LINK_FIRST_BYTE = 40 };

struct secret {
    uint8_t bytes[32];
};

struct link;

struct link_handlers {
    void (*ready)(void *context, struct link *link); /* optional */
    void (*message)(void *context, struct link *link, const struct control *message);
    /* 0 if the peer closed it, EACCES for another secret, EPROTO for another protocol or version,
     * or the socket's errno. The owner still closes the link. */
    void (*failed)(void *context, struct link *link, int cause);
};

/* Takes over a socket, which a dialler may still be connecting. The owner keeps the deadlines. */
struct link *link_open(struct event_base *base, int fd, bool is_dialler,
                       const struct secret *secret, const struct link_handlers *handlers,
                       void *context);
/* Accepts NULL, and may be called from a handler. */
void link_close(struct link *link);
/* For a link that is ready. Never calls a handler. */
void link_send(struct link *link, const struct control *message);
/* Whether a failure shows that the peer's machine is up and has hung up, unlike a timeout. */
bool link_was_closed_by_peer(int cause);
