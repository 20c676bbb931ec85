/* A server for PyTorch's TCPStore protocol. Its owner listens and decides who may connect. */
#pragma once

#include <event2/event.h>

/* Tells why a client was dropped, such as a protocol that is too old or a limit. Only the first few
 * are told of. It must not destroy the server. */
typedef void store_complaint_cb(void *context, const char *text);

struct store_server *store_server_create(struct event_base *base, store_complaint_cb *complaint,
                                         void *context);
/* For keys, values and buffers together, in place of 1 GiB. Call it before adopting anything. */
void store_server_limit_memory(struct store_server *server, size_t limit_bytes);
/* Closes every connection and forgets every key. Accepts NULL. */
void store_server_destroy(struct store_server *server);
/* Takes over a connected, non-blocking socket from which nothing has been read. */
void store_server_adopt(struct store_server *server, int fd);
