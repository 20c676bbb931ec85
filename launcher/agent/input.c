#include "launcher/agent/input.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

struct input {
    struct event_base *base;
    struct session *session;
    int fd;
    struct event *writable;
    struct buffer pending;
    bool has_ended;
};

static void disconnect(struct input *input)
{
    if (input->writable)
        event_free(input->writable);
    input->writable = NULL;
    file_close(&input->fd);
}

/* What a rank that has gone did not take waits for the next. */
static void flush(struct input *input)
{
    if (input->fd >= 0 && input->pending.length) {
        ssize_t written = write(input->fd, input->pending.data, input->pending.length);
        if (written < 0 && errno != EAGAIN && errno != EINTR) {
            disconnect(input);
            return;
        }
        buffer_drop_front(&input->pending, written > 0 ? (size_t)written : 0);
        if (input->pending.length)
            event_add(input->writable, NULL);
        else
            session_send(input->session, (struct channel_message){.type = CHANNEL_INPUT_TAKEN});
    }
    if (input->has_ended && !input->pending.length)
        disconnect(input);
}

static void writable_cb(evutil_socket_t fd, short what, void *input)
{
    (void)fd, (void)what;
    flush(input);
}

int input_connect(struct input *input)
{
    int ends[2];
    disconnect(input);
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    input->fd = ends[1];
    evutil_make_socket_nonblocking(input->fd);
    input->writable = event_new(input->base, input->fd, EV_WRITE, writable_cb, input);
    flush(input);
    return ends[0];
}

void input_feed(struct input *input, struct blob bytes)
{
    buffer_add(&input->pending, bytes.data, bytes.length);
    input->has_ended |= !bytes.length;
    flush(input);
}

struct input *input_create(struct event_base *base, struct session *session)
{
    struct input *input = xcalloc(1, sizeof *input);
    *input = (struct input){.base = base, .session = session, .fd = -1};
    return input;
}

void input_destroy(struct input *input)
{
    if (!input)
        return;
    disconnect(input);
    buffer_free(&input->pending);
    free(input);
}
