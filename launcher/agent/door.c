#include "launcher/agent/door.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/agent/probe.h"
#include "rendezvous/store_server.h"
#include "rendezvous/timer.h"

enum {
    FIRST_BYTE_MS = 60000,
    STRANGER_LIMIT = 1024, /* silent connections from outside the job, so that they starve nobody */
    ACCEPT_BURST = 256,
    ACCEPT_PAUSE_MS = 100,
};

struct visitor {
    LIST_ENTRY(visitor) entries;
    struct door *door;
    int fd;
    struct address peer;
    bool is_stranger;
    struct event *readable;
};

struct door {
    struct event_base *base;
    struct session *session;
    const struct token *token;
    struct event *listeners[2];
    struct timer *pause;
    LIST_HEAD(, visitor) visitors;
    int strangers;
    struct store_server *store;
    struct address *allowed; /* sorted */
    size_t allowed_count;
    door_link_cb *link;
    void *context;
};

static bool is_allowed(const struct door *door, struct address peer)
{
    return door->store &&
           (address_is_loopback(peer) ||
            bsearch(&peer, door->allowed, door->allowed_count, sizeof peer, address_compare));
}

/* Returns the socket. */
static int visitor_release(struct visitor *visitor)
{
    int fd = visitor->fd;
    visitor->door->strangers -= visitor->is_stranger;
    LIST_REMOVE(visitor, entries);
    event_free(visitor->readable);
    free(visitor);
    return fd;
}

static void answer_probe(const struct door *door, int fd)
{
    uint8_t request[PROBE_REQUEST_BYTES];
    if (read(fd, request, sizeof request) == sizeof request) {
        struct token answer = probe_answer(door->token, request);
        send(fd, &answer, sizeof answer, 0);
    }
}

static void first_byte_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct visitor *visitor = context;
    struct door *door = visitor->door;
    struct address peer = visitor->peer;
    uint8_t first;
    visitor_release(visitor);
    bool has_byte = recv(fd, &first, 1, MSG_PEEK) == 1;
    if (has_byte && first == LINK_FIRST_BYTE) {
        door->link(door->context, fd, peer);
    } else if (has_byte && first != PROBE_FIRST_BYTE && is_allowed(door, peer)) {
        store_server_adopt(door->store, fd);
    } else {
        if (has_byte && first == PROBE_FIRST_BYTE)
            answer_probe(door, fd);
        close(fd);
    }
}

static void welcome(struct door *door, int fd, struct address peer)
{
    struct visitor *visitor = xcalloc(1, sizeof *visitor);
    *visitor =
        (struct visitor){.door = door,
                         .fd = fd,
                         .peer = peer,
                         .is_stranger = !is_allowed(door, peer),
                         .readable = event_new(door->base, fd, EV_READ, first_byte_cb, visitor)};
    LIST_INSERT_HEAD(&door->visitors, visitor, entries);
    door->strangers += visitor->is_stranger;
    bool is_crowded = visitor->is_stranger && door->strangers > STRANGER_LIMIT;
    struct timeval patience = clock_timeval(is_crowded ? ACCEPT_PAUSE_MS : FIRST_BYTE_MS);
    event_add(visitor->readable, &patience);
}

static void set_listening(struct door *door, bool is_on)
{
    for (size_t i = 0; i < COUNT_OF(door->listeners) && door->listeners[i]; i++)
        if (is_on)
            event_add(door->listeners[i], NULL);
        else
            event_del(door->listeners[i]);
}

static void resume_cb(void *door)
{
    set_listening(door, true);
}

static void accept_cb(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct door *door = context;
    for (int i = 0; i < ACCEPT_BURST; i++) {
        struct address peer;
        int fd = socket_accept(listener, &peer);
        if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
            set_listening(door, false);
            timer_once(door->pause, ACCEPT_PAUSE_MS);
        }
        if (fd < 0)
            return;
        welcome(door, fd, peer);
    }
}

int door_listen(struct door *door, struct address address, int port)
{
    int fd = socket_listen(address, port);
    if (fd < 0 || socket_local_address(fd, &address, &port) < 0) {
        file_close(&fd);
        return -1;
    }
    door->listeners[door->listeners[0] != NULL] =
        event_new(door->base, fd, EV_READ | EV_PERSIST, accept_cb, door);
    set_listening(door, true);
    return port;
}

static void complaint_cb(void *context, const char *text)
{
    const struct door *door = context;
    session_say(door->session, CHANNEL_NODE_NOTICE, "store: %s", text);
}

void door_reset_store(struct door *door, const struct address *allowed, int count)
{
    store_server_destroy(door->store);
    free(door->allowed);
    door->store = NULL;
    door->allowed = NULL;
    door->allowed_count = (size_t)count;
    if (!count)
        return;
    door->store = store_server_create(door->base, complaint_cb, door);
    door->allowed = xcalloc(door->allowed_count, sizeof *allowed);
    memcpy(door->allowed, allowed, door->allowed_count * sizeof *allowed);
    qsort(door->allowed, door->allowed_count, sizeof *allowed, address_compare);
}

struct door *door_create(struct event_base *base, struct session *session,
                         const struct token *token, door_link_cb *link, void *context)
{
    struct door *door = xcalloc(1, sizeof *door);
    *door = (struct door){.base = base,
                          .session = session,
                          .token = token,
                          .pause = timer_new(base, resume_cb, door),
                          .link = link,
                          .context = context};
    return door;
}

void door_destroy(struct door *door)
{
    if (!door)
        return;
    for (struct visitor *visitor = LIST_FIRST(&door->visitors), *next; visitor; visitor = next) {
        next = LIST_NEXT(visitor, entries);
        close(visitor_release(visitor));
    }
    for (size_t i = 0; i < COUNT_OF(door->listeners) && door->listeners[i]; i++) {
        int fd = event_get_fd(door->listeners[i]);
        event_free(door->listeners[i]);
        close(fd);
    }
    door_reset_store(door, NULL, 0);
    timer_free(door->pause);
    free(door);
}
