/* Frames over a socket or a pair of pipes: a little-endian u32 length, then that many bytes. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stddef.h>

enum { WIRE_HEADER_BYTES = 4 };

struct wire_handlers {
    void (*frame)(void *context, const void *bytes, size_t length);
    /* Nothing more will come. `cause` is 0 at the end of input, else an errno. */
    void (*closed)(void *context, int cause);
    /* Optional: a backlog has been written. */
    void (*drained)(void *context);
};

/* Takes over the descriptors, which may be the same one. A frame above the limit closes it. */
struct wire *wire_open(struct event_base *base, int in_fd, int out_fd, size_t limit_bytes,
                       const struct wire_handlers *handlers, void *context);
/* Drops any backlog. Accepts NULL, and may be called from a handler. */
void wire_close(struct wire *wire);

/* Never blocks and never calls a handler. The caller bounds the backlog. */
void wire_send(struct wire *wire, const void *bytes, size_t length);
size_t wire_backlog(const struct wire *wire);
void wire_set_limit(struct wire *wire, size_t limit_bytes);
