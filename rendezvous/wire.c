#include "rendezvous/wire.h"

#include <endian.h>
#include <errno.h>
#include <event2/buffer.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/reader.h"

enum { SMALL_READ_BYTES = 4096, LARGE_READ_BYTES = 256 << 10 };

struct wire {
    int in_fd, out_fd;
    struct event *readable, *writable;
    struct buffer in;
    struct evbuffer *out;
    size_t limit_bytes;
    size_t read_bytes;
    int write_failure; /* an errno; output is dropped from then on */
    bool in_handler, closed;
    const struct wire_handlers *handlers;
    void *context;
};

static void destroy(struct wire *wire)
{
    event_free(wire->readable);
    event_free(wire->writable);
    close(wire->in_fd);
    if (wire->out_fd != wire->in_fd)
        close(wire->out_fd);
    buffer_free(&wire->in);
    evbuffer_free(wire->out);
    free(wire);
}

void wire_close(struct wire *wire)
{
    if (wire && wire->in_handler)
        wire->closed = true;
    else if (wire)
        destroy(wire);
}

/* Returns false if a frame is above the limit. */
static bool deliver_frames(struct wire *wire)
{
    struct reader reader = reader_over(wire->in.data, wire->in.length);
    size_t used = 0;
    while (!wire->closed) {
        size_t length = reader_limit(&reader, reader_u32(&reader), wire->limit_bytes);
        const void *bytes = reader_bytes(&reader, length);
        if (!bytes)
            break;
        used += WIRE_HEADER_BYTES + length;
        wire->handlers->frame(wire->context, bytes, length);
    }
    buffer_drop_front(&wire->in, used);
    return reader.status != READER_INVALID;
}

static void readable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct wire *wire = context;
    ssize_t got = read(fd, buffer_reserve(&wire->in, wire->read_bytes), wire->read_bytes);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    /* A socket's error goes to whichever call comes first, and that may have been a write. */
    int cause = got < 0 ? errno : wire->write_failure;
    bool open = got > 0;
    wire->in_handler = true;
    if (open) {
        if ((size_t)got == wire->read_bytes)
            wire->read_bytes = LARGE_READ_BYTES;
        buffer_grew(&wire->in, (size_t)got);
        open = deliver_frames(wire);
        cause = EMSGSIZE;
    }
    if (!open && !wire->closed) {
        event_del(wire->readable);
        wire->handlers->closed(wire->context, cause);
    }
    wire->in_handler = false;
    if (wire->closed)
        destroy(wire);
}

static void flush(struct wire *wire)
{
    if (!wire->write_failure && evbuffer_write(wire->out, wire->out_fd) < 0 && errno != EAGAIN &&
        errno != EINTR)
        wire->write_failure = errno;
    if (wire->write_failure)
        evbuffer_drain(wire->out, wire_backlog(wire));
    if (wire_backlog(wire))
        event_add(wire->writable, NULL);
}

static void writable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct wire *wire = context;
    flush(wire);
    if (!wire_backlog(wire) && wire->handlers->drained)
        wire->handlers->drained(wire->context);
}

struct wire *wire_open(struct event_base *base, int in_fd, int out_fd, size_t limit_bytes,
                       const struct wire_handlers *handlers, void *context)
{
    struct wire *wire = xcalloc(1, sizeof *wire);
    *wire = (struct wire){
        .in_fd = in_fd,
        .out_fd = out_fd,
        .readable = event_new(base, in_fd, EV_READ | EV_PERSIST, readable_cb, wire),
        .writable = event_new(base, out_fd, EV_WRITE, writable_cb, wire),
        .out = evbuffer_new(),
        .limit_bytes = limit_bytes,
        .read_bytes = SMALL_READ_BYTES,
        .handlers = handlers,
        .context = context,
    };
    evutil_make_socket_nonblocking(in_fd);
    evutil_make_socket_nonblocking(out_fd);
    event_add(wire->readable, NULL);
    return wire;
}

void wire_send(struct wire *wire, const void *bytes, size_t length)
{
    bool was_idle = !wire_backlog(wire);
    uint32_t header = htole32((uint32_t)length);
    evbuffer_add(wire->out, &header, sizeof header);
    evbuffer_add(wire->out, bytes, length);
    if (was_idle)
        flush(wire);
}

size_t wire_backlog(const struct wire *wire)
{
    return evbuffer_get_length(wire->out);
}

void wire_set_limit(struct wire *wire, size_t limit_bytes)
{
    wire->limit_bytes = limit_bytes;
}
