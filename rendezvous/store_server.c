/* Moves bytes between sockets and sessions. A round trip costs one recv and one send, and an idle
 * connection holds no buffer. A client that does not take its replies is not read until it has. */
#include "rendezvous/store_server.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>
#include <utlist.h>

#include "base/address.h"
#include "base/buffer.h"
#include "rendezvous/store_protocol.h"
#include "rendezvous/store_session.h"

enum {
    MEMORY_LIMIT_BYTES = 1 << 30,
    READ_BYTES = 128 << 10,
    BACKLOG_LIMIT_BYTES = 64 << 10, /* one more reply may go beyond it */
    PIECES_PER_SEND = 64,
    COMPLAINTS_LIMIT = 16,
};

struct connection {
    struct store_session session; /* first, so that a session is its connection */
    struct store_server *server;
    int fd;
    struct event *readable, *writable;
    bool has_greeted, is_stalled;
    struct buffer unread; /* requests that are incomplete, or that wait for the backlog to go */
    size_t unread_charge_bytes;
    struct store_scan scan;
    struct connection *prev, *next;
};

struct store_server {
    struct event_base *base;
    store_complaint_cb *complaint;
    void *context;
    int complaint_count;
    struct store_keys keys;
    struct connection *connections;
    char input[READ_BYTES];
};

static void close_connection(struct connection *connection)
{
    struct store_server *server = connection->server;
    store_session_cancel_wait(&connection->session);
    evbuffer_free(connection->session.replies);
    store_session_replies_sent(&connection->session);
    store_keys_refund(&server->keys, connection->unread_charge_bytes);
    buffer_free(&connection->unread);
    event_free(connection->readable);
    event_free(connection->writable);
    close(connection->fd);
    DL_DELETE(server->connections, connection);
    free(connection);
}

static void complain(struct connection *connection, struct error *cause)
{
    struct store_server *server = connection->server;
    if (!server->complaint || server->complaint_count == COMPLAINTS_LIMIT)
        return;
    server->complaint_count++;
    struct sockaddr_storage from = {0};
    socklen_t length = sizeof from;
    struct address peer;
    if (getpeername(connection->fd, (struct sockaddr *)&from, &length) == 0 &&
        address_from_sockaddr((struct sockaddr *)&from, &peer, NULL))
        error_write_prefix(cause, "the store dropped a client at %s", address_format(peer).text);
    else
        error_write_prefix(cause, "the store dropped a client");
    server->complaint(server->context, cause->text);
}

static ssize_t send_some(struct connection *connection)
{
    struct iovec pieces[PIECES_PER_SEND];
    int count = evbuffer_peek(connection->session.replies, -1, NULL, pieces, PIECES_PER_SEND);
    if (count == 1)
        return send(connection->fd, pieces[0].iov_base, pieces[0].iov_len, MSG_NOSIGNAL);
    struct msghdr message = {.msg_iov = pieces,
                             .msg_iovlen = count < PIECES_PER_SEND ? count : PIECES_PER_SEND};
    return sendmsg(connection->fd, &message, MSG_NOSIGNAL);
}

/* Sends the replies, or stalls the connection until it can take them. It is never closed here:
 * a client that has gone may have left requests that need no reply, and those still count. */
static void flush(struct connection *connection)
{
    struct evbuffer *replies = connection->session.replies;
    for (size_t left; (left = evbuffer_get_length(replies));) {
        ssize_t sent = send_some(connection);
        if (sent < 0 && (errno == EAGAIN || errno == EINTR)) {
            connection->is_stalled = true;
            event_del(connection->readable);
            event_add(connection->writable, NULL);
            return;
        }
        evbuffer_drain(replies, sent < 0 ? left : (size_t)sent);
    }
    store_session_replies_sent(&connection->session);
}

static void on_wake(struct store_session *session)
{
    struct connection *connection = (struct connection *)session;
    if (!connection->is_stalled)
        flush(connection);
}

/* PyTorch before 2.2 sends no greeting and numbers its queries differently. */
static enum reader_status check_greeting(struct store_bytes input, struct error *error)
{
    struct reader reader = reader_over(input.data, input.length);
    uint8_t type = reader_u8(&reader);
    if (type == STORE_VALIDATE && (reader_u32(&reader) == STORE_MAGIC || reader.status))
        return reader.status;
    error_write(error, type <= STORE_CANCEL_WAIT
                           ? "it speaks the store protocol of PyTorch 2.1 or older; use PyTorch "
                             "2.2 or later, or let rank 0 host the store with --store rank0"
                           : "it does not speak PyTorch's store protocol");
    return READER_INVALID;
}

static enum reader_status scan_request(struct connection *connection, struct store_bytes input,
                                       struct error *error)
{
    enum reader_status status = connection->has_greeted ? READER_OK : check_greeting(input, error);
    connection->has_greeted = status == READER_OK;
    return status == READER_OK ? store_request_scan(&connection->scan, input, error) : status;
}

/* Executes whole requests until the connection stalls, and leaves the rest in `input`. */
static int execute(struct connection *connection, struct store_bytes *input, struct error *error)
{
    while (input->length && !connection->is_stalled) {
        enum reader_status status = scan_request(connection, *input, error);
        if (status == READER_INCOMPLETE)
            break;
        struct store_bytes request = {input->data, connection->scan.length};
        if (status != READER_OK || store_session_execute(&connection->session, request, error) < 0)
            return -1;
        input->data = (const char *)input->data + request.length;
        input->length -= request.length;
        connection->scan = (struct store_scan){0};
        if (evbuffer_get_length(connection->session.replies) >= BACKLOG_LIMIT_BYTES)
            flush(connection);
    }
    return 0;
}

static int keep_unread(struct connection *connection, struct store_bytes rest, struct error *error)
{
    struct buffer *unread = &connection->unread;
    if (!rest.length)
        buffer_free(unread);
    else if (unread->length)
        buffer_drop_front(unread, unread->length - rest.length);
    else
        buffer_add(unread, rest.data, rest.length);

    store_keys_refund(&connection->server->keys, connection->unread_charge_bytes);
    bool fits = store_keys_charge(&connection->server->keys, unread->capacity);
    connection->unread_charge_bytes = fits ? unread->capacity : 0;
    return fits ? 0 : store_session_refuse_full(&connection->session, error);
}

/* `input` is the connection's unread bytes if it has any. */
static void serve(struct connection *connection, struct store_bytes input)
{
    struct error error;
    bool failed =
        execute(connection, &input, &error) < 0 || keep_unread(connection, input, &error) < 0;
    if (!connection->is_stalled)
        flush(connection);
    if (failed) {
        complain(connection, &error);
        close_connection(connection);
    }
}

static void serve_unread(struct connection *connection)
{
    serve(connection, (struct store_bytes){connection->unread.data, connection->unread.length});
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct connection *connection = context;
    struct buffer *unread = &connection->unread;
    char *input = connection->server->input;
    ssize_t got = recv(fd, input, READ_BYTES, 0);
    if (got <= 0) {
        if (got == 0 || (errno != EAGAIN && errno != EINTR))
            close_connection(connection);
    } else if (unread->length) {
        buffer_add(unread, input, (size_t)got);
        serve_unread(connection);
    } else {
        serve(connection, (struct store_bytes){input, (size_t)got});
    }
}

static void on_writable(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connection *connection = context;
    connection->is_stalled = false;
    flush(connection);
    if (connection->is_stalled)
        return;
    event_add(connection->readable, NULL);
    serve_unread(connection);
}

void store_server_adopt(struct store_server *server, int fd)
{
    struct connection *connection = xcalloc(1, sizeof *connection);
    *connection = (struct connection){
        .session = {.keys = &server->keys, .replies = evbuffer_new(), .on_wake = on_wake},
        .server = server,
        .fd = fd,
        .readable = event_new(server->base, fd, EV_READ | EV_PERSIST, on_readable, connection),
        .writable = event_new(server->base, fd, EV_WRITE, on_writable, connection),
    };
    DL_APPEND(server->connections, connection);
    event_add(connection->readable, NULL);
}

struct store_server *store_server_create(struct event_base *base, store_complaint_cb *complaint,
                                         void *context)
{
    struct store_server *server = xcalloc(1, sizeof *server);
    server->base = base;
    server->complaint = complaint;
    server->context = context;
    server->keys.limit_bytes = MEMORY_LIMIT_BYTES;
    return server;
}

void store_server_limit_memory(struct store_server *server, size_t limit_bytes)
{
    server->keys.limit_bytes = limit_bytes;
}

void store_server_destroy(struct store_server *server)
{
    if (!server)
        return;
    for (struct connection *each = server->connections, *next; each; each = next) {
        next = each->next;
        close_connection(each);
    }
    store_keys_free(&server->keys);
    free(server);
}
