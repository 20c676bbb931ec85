/* The agent's listening ports. A connection's first byte tells a probe from a control link from a
 * client of the store, so one port serves all three, and a probe vouches for the store's port. */
#pragma once

#include "launcher/agent/session.h"

/* The receiver owns the socket, from which nothing has been read. */
typedef void door_link_cb(void *context, int fd, struct address peer);

/* `token` is read for each probe. */
struct door *door_create(struct event_base *base, struct session *session,
                         const struct token *token, door_link_cb *link, void *context);
void door_destroy(struct door *door);

/* At most twice. Port 0 picks a free one. Returns the port, or -1 with errno set. */
int door_listen(struct door *door, struct address address, int port);
/* Drops the store and its clients. If there are addresses, a new one is open to them alone. */
void door_reset_store(struct door *door, const struct address *allowed, int count);
