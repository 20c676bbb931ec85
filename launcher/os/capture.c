#include "launcher/os/capture.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/os/process.h"

enum { CHUNK_BYTES = 16384 };

struct stream {
    int fd;
    struct event *readable;
    struct buffer *text;
};

struct capture {
    struct children *children;
    pid_t pid; /* 0 once reaped */
    struct stream streams[2];
    struct event *deadline;
    struct capture_result result;
    capture_cb *callback;
    void *context;
};

static bool read_some(struct stream *stream)
{
    ssize_t got = read(stream->fd, buffer_reserve(stream->text, CHUNK_BYTES), CHUNK_BYTES);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        event_del(stream->readable);
    bool kept = got > 0 && stream->text->length < CAPTURE_LIMIT_BYTES;
    buffer_grew(stream->text, kept ? (size_t)got : 0);
    return kept;
}

static void readable_cb(evutil_socket_t fd, short what, void *stream)
{
    (void)fd, (void)what;
    read_some(stream);
}

/* The pipes are not read to their end, since a grandchild may hold them for ever. */
static void finish(struct capture *capture)
{
    for (size_t i = 0; i < COUNT_OF(capture->streams); i++)
        while (read_some(&capture->streams[i]))
            ;
    capture->callback(capture->context, &capture->result);
    capture_cancel(capture);
}

static void exited_cb(void *context, pid_t pid, int wait_status)
{
    (void)pid;
    struct capture *capture = context;
    capture->pid = 0;
    capture->result.exit_code = process_exit_code(wait_status);
    finish(capture);
}

static void kill_program(struct capture *capture)
{
    if (capture->pid <= 0)
        return;
    kill(-capture->pid, SIGKILL);
    children_forget(capture->children, capture->pid);
    capture->pid = 0;
}

static void deadline_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct capture *capture = context;
    kill_program(capture);
    capture->result.timed_out = true;
    capture->result.exit_code = 128 + SIGKILL;
    finish(capture);
}

/* Returns the child's end. */
static int open_stream(struct stream *stream, struct event_base *base)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    stream->fd = ends[0];
    evutil_make_socket_nonblocking(stream->fd);
    stream->readable = event_new(base, stream->fd, EV_READ | EV_PERSIST, readable_cb, stream);
    event_add(stream->readable, NULL);
    return ends[1];
}

static int open_input(const char *text)
{
    int fd = memfd_create("input", MFD_CLOEXEC);
    if (fd >= 0 && (file_write_all(fd, text, strlen(text)) < 0 || lseek(fd, 0, SEEK_SET) < 0))
        file_close(&fd);
    return fd;
}

struct capture *capture_start(struct children *children, const struct capture_request *request,
                              capture_cb *callback, void *context, struct error *error)
{
    struct event_base *base = children_base(children);
    struct capture *capture = xcalloc(1, sizeof *capture);
    *capture = (struct capture){
        .children = children,
        .streams = {{.fd = -1, .text = &capture->result.out},
                    {.fd = -1, .text = &capture->result.err}},
        .deadline = evtimer_new(base, deadline_cb, capture),
        .callback = callback,
        .context = context,
    };
    struct process_options options = {
        .stdio = {open_input(request->input ? request->input : ""),
                  open_stream(&capture->streams[0], base), open_stream(&capture->streams[1], base)},
        .new_session = true,
        .death_signal = SIGKILL,
    };
    if (options.stdio[0] < 0 || options.stdio[1] < 0 || options.stdio[2] < 0)
        capture->pid = error_errno(error, "cannot run %s", request->argv[0]);
    else
        capture->pid = process_start(request->argv, request->env, &options, error);
    for (size_t i = 0; i < COUNT_OF(options.stdio); i++)
        file_close(&options.stdio[i]);
    if (capture->pid < 0) {
        capture_cancel(capture);
        return NULL;
    }
    children_watch(children, capture->pid, exited_cb, capture);
    struct timeval timeout = clock_timeval(request->timeout_ms);
    evtimer_add(capture->deadline, &timeout);
    return capture;
}

void capture_cancel(struct capture *capture)
{
    if (!capture)
        return;
    kill_program(capture);
    for (size_t i = 0; i < COUNT_OF(capture->streams); i++) {
        if (capture->streams[i].readable)
            event_free(capture->streams[i].readable);
        file_close(&capture->streams[i].fd);
        buffer_free(capture->streams[i].text);
    }
    event_free(capture->deadline);
    free(capture);
}
