#include "launcher/keeper/viewers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "base/file.h"
#include "launcher/os/peer.h"
#include "rendezvous/wire.h"

enum {
    BEHIND_BYTES = 1 << 20,
    GUEST_BACKLOG_BYTES = 16 << 20, /* a later viewer must not slow the job, so it skips */
};

struct viewer {
    LIST_ENTRY(viewer) entries;
    struct viewers *viewers;
    struct wire *wire;
    bool is_watching, has_skipped;
};

struct viewers {
    struct event_base *base;
    struct record *record;
    struct event *accepting;
    LIST_HEAD(, viewer) all;
    struct viewer *owner;
    bool asked_for_input;
    struct buffer frame;
    const struct viewers_handlers *handlers;
    void *context;
};

static void send_to(struct viewer *viewer, enum view_kind kind, const void *bytes, size_t length)
{
    struct buffer *frame = &viewer->viewers->frame;
    buffer_truncate(frame, 0);
    buffer_add_u8(frame, kind);
    buffer_add(frame, bytes, length);
    wire_send(viewer->wire, frame->data, frame->length);
}

static void viewer_destroy(struct viewer *viewer)
{
    if (viewer == viewer->viewers->owner)
        viewer->viewers->owner = NULL;
    LIST_REMOVE(viewer, entries);
    wire_close(viewer->wire);
    free(viewer);
}

static void viewer_leaves(struct viewer *viewer, bool has_hung_up)
{
    struct viewers *viewers = viewer->viewers;
    bool was_owner = viewer == viewers->owner;
    viewer_destroy(viewer);
    if (was_owner)
        viewers->handlers->owner_gone(viewers->context, has_hung_up);
    viewers->handlers->drained(viewers->context);
}

static void send_ranks(struct viewer *viewer)
{
    json_t *ranks = viewer->viewers->handlers->ranks(viewer->viewers->context);
    char *text = json_dumps(ranks, JSON_COMPACT | JSON_REAL_PRECISION(6));
    if (text && !wire_backlog(viewer->wire))
        send_to(viewer, VIEW_RANKS, text, strlen(text));
    free(text);
    json_decref(ranks);
}

static void frame_cb(void *context, const void *bytes, size_t length)
{
    struct viewer *viewer = context;
    struct viewers *viewers = viewer->viewers;
    struct reader reader = reader_over(bytes, length);
    enum view_kind kind = reader_u8(&reader);
    if (kind == VIEW_SIGNAL) {
        viewers->handlers->signal(viewers->context, reader_u8(&reader));
    } else if (kind == VIEW_INPUT || kind == VIEW_TYPED) {
        viewers->asked_for_input = false;
        viewers->handlers->input(viewers->context,
                                 (struct blob){(const char *)reader.next, reader.left},
                                 kind == VIEW_TYPED);
    } else if (kind == VIEW_STATUS) {
        send_ranks(viewer);
    } else if (kind == VIEW_WATCH) {
        viewer->is_watching = true;
    } else {
        viewer_leaves(viewer, true);
    }
}

static void closed_cb(void *viewer, int cause)
{
    (void)cause;
    viewer_leaves(viewer, false);
}

static void drained_cb(void *context)
{
    const struct viewer *viewer = context;
    viewer->viewers->handlers->drained(viewer->viewers->context);
}

static struct viewer *add_viewer(struct viewers *viewers, int fd)
{
    static const struct wire_handlers handlers = {frame_cb, closed_cb, drained_cb};
    struct viewer *viewer = xcalloc(1, sizeof *viewer);
    viewer->viewers = viewers;
    viewer->wire = wire_open(viewers->base, fd, fd, VIEW_INPUT_BYTES + 1, &handlers, viewer);
    LIST_INSERT_HEAD(&viewers->all, viewer, entries);
    return viewer;
}

static void accept_cb(evutil_socket_t listener, short what, void *viewers)
{
    (void)what;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd >= 0 && peer_is_own_user(fd, NULL))
        add_viewer(viewers, fd);
    else
        file_close(&fd);
}

void viewers_send(struct viewers *viewers, enum view_kind kind, const void *bytes, size_t length)
{
    static const char SKIPPED[] = "ddlaunch: some output was skipped; `ddlaunch logs` has it\n";
    if (kind != VIEW_LIVE_LINE)
        record_output(viewers->record, bytes, length);
    struct viewer *viewer;
    LIST_FOREACH(viewer, &viewers->all, entries)
    {
        bool skips = viewer != viewers->owner && wire_backlog(viewer->wire) > GUEST_BACKLOG_BYTES;
        if (viewer->has_skipped && !skips)
            send_to(viewer, VIEW_STDERR, SKIPPED, strlen(SKIPPED));
        viewer->has_skipped = skips;
        if (viewer->is_watching && !skips &&
            (kind != VIEW_LIVE_LINE || !length || !wire_backlog(viewer->wire)))
            send_to(viewer, kind, bytes, length);
    }
}

void viewers_want_input(struct viewers *viewers)
{
    if (viewers->owner && !viewers->asked_for_input)
        send_to(viewers->owner, VIEW_WANT_INPUT, NULL, 0);
    viewers->asked_for_input = true;
}

void viewers_release_owner(struct viewers *viewers)
{
    if (!viewers->owner)
        return;
    send_to(viewers->owner, VIEW_EXIT, &(uint8_t){0}, 1);
    viewers->owner->is_watching = false;
    viewers->owner = NULL;
}

void viewers_finish(struct viewers *viewers, int exit_code)
{
    /* A viewer that is slow to read keeps us here, but the job must not look alive for it. */
    event_del(viewers->accepting);
    record_stop_listening(viewers->record);
    struct viewer *viewer;
    LIST_FOREACH(viewer, &viewers->all, entries)
    {
        send_to(viewer, VIEW_EXIT, &(uint8_t){(uint8_t)exit_code}, 1);
    }
}

bool viewers_are_behind(const struct viewers *viewers)
{
    return viewers->owner && wire_backlog(viewers->owner->wire) > BEHIND_BYTES;
}

bool viewers_have_owner(const struct viewers *viewers)
{
    return viewers->owner != NULL;
}

bool viewers_are_flushed(const struct viewers *viewers)
{
    const struct viewer *viewer;
    LIST_FOREACH(viewer, &viewers->all, entries)
    {
        if (wire_backlog(viewer->wire))
            return false;
    }
    return true;
}

struct viewers *viewers_create(struct event_base *base, int owner_fd, struct record *record,
                               const struct viewers_handlers *handlers, void *context)
{
    struct viewers *viewers = xcalloc(1, sizeof *viewers);
    *viewers =
        (struct viewers){.base = base, .record = record, .handlers = handlers, .context = context};
    viewers->owner = add_viewer(viewers, owner_fd);
    viewers->owner->is_watching = true;
    viewers->accepting =
        event_new(base, record_listener(record), EV_READ | EV_PERSIST, accept_cb, viewers);
    if (record)
        event_add(viewers->accepting, NULL);
    return viewers;
}

void viewers_destroy(struct viewers *viewers)
{
    for (struct viewer *viewer = LIST_FIRST(&viewers->all), *next; viewer; viewer = next) {
        next = LIST_NEXT(viewer, entries);
        viewer_destroy(viewer);
    }
    event_free(viewers->accepting);
    buffer_free(&viewers->frame);
    free(viewers);
}
