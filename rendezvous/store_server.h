/* A server for PyTorch's TCPStore protocol. Its owner listens and decides who may connect. */
#pragma once

#include <event2/event.h>

/* Tells why a client was dropped, such as a protocol that is too old or a limit. */
typedef void store_complaint_cb(void *context, const char *text);

struct store_server *store_server_create(struct event_base *base, store_complaint_cb *complaint,
                                         void *context);
/* Closes every connection and forgets every key. */
void store_server_destroy(struct store_server *server);
/* Takes over a connected, non-blocking socket from which nothing has been read. */
void store_server_adopt(struct store_server *server, int fd);
