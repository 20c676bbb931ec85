#include "launcher/spawn/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <libssh/callbacks.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"

enum {
    INPUT_BYTES = 64 << 10,
    BACKLOG_BYTES = 128 << 10, /* beyond it, output stays in libssh and the window closes */
    /* libssh reopens the window for one stream while the other is stuck. Past this much, the socket
     * is not read. */
    HELD_LIMIT_BYTES = 4 << 20,
    UNKNOWN_SIGNAL_CODE = 255,
};

struct output {
    int fd;
    struct buffer backlog;
    size_t written; /* of the backlog */
    size_t held;    /* at most this much waits in libssh */
};

struct relay {
    ssh_session session;
    ssh_channel channel;
    ssh_event event;
    struct output outputs[2]; /* indexed by libssh's is_stderr */
    bool fetching;
    struct buffer input;
    bool input_ended;
    bool closed; /* nothing more will arrive */
    bool has_result;
    struct relay_result result;
};

static bool is_gone(ssh_session session)
{
    return ssh_get_fd(session) < 0 || ssh_get_status(session) & (SSH_CLOSED | SSH_CLOSED_ERROR);
}

static struct pollfd socket_interest(ssh_session session)
{
    bool sending = ssh_get_poll_flags(session) & SSH_WRITE_PENDING;
    return (struct pollfd){ssh_get_fd(session), POLLIN | (sending ? POLLOUT : 0), 0};
}

/* Until a command runs, sshd leaves Nagle's algorithm on, and holds the second of two small packets
 * until the first is acknowledged. Our kernel would take 40 ms over that. */
bool relay_wait(ssh_session session)
{
    struct pollfd socket = socket_interest(session);
    setsockopt(socket.fd, IPPROTO_TCP, TCP_QUICKACK, &(int){1}, sizeof(int));
    return !is_gone(session) && (poll(&socket, 1, -1) > 0 || errno == EINTR);
}

static int data_cb(ssh_session session, ssh_channel channel, void *bytes, uint32_t length,
                   int is_stderr, void *context)
{
    (void)session, (void)channel;
    struct relay *relay = context;
    struct output *output = &relay->outputs[is_stderr != 0];
    if (relay->fetching || output->backlog.length >= BACKLOG_BYTES) {
        output->held = length;
        return 0;
    }
    buffer_add(&output->backlog, bytes, length);
    output->held = 0;
    return (int)length;
}

static void exit_status_cb(ssh_session session, ssh_channel channel, int status, void *context)
{
    (void)session, (void)channel;
    struct relay *relay = context;
    relay->has_result = true;
    relay->result.exit_code = status;
}

static int signal_exit_code(const char *name)
{
    static const struct {
        const char *name;
        int number;
    } signals[] = {{"ABRT", SIGABRT}, {"ALRM", SIGALRM}, {"FPE", SIGFPE},   {"HUP", SIGHUP},
                   {"ILL", SIGILL},   {"INT", SIGINT},   {"KILL", SIGKILL}, {"PIPE", SIGPIPE},
                   {"QUIT", SIGQUIT}, {"SEGV", SIGSEGV}, {"TERM", SIGTERM}, {"USR1", SIGUSR1},
                   {"USR2", SIGUSR2}}; /* all that the protocol names */
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (strcmp(signals[i].name, name) == 0)
            return 128 + signals[i].number;
    return UNKNOWN_SIGNAL_CODE;
}

static void exit_signal_cb(ssh_session session, ssh_channel channel, const char *name, int core,
                           const char *message, const char *language, void *context)
{
    (void)session, (void)channel, (void)core, (void)message, (void)language;
    struct relay *relay = context;
    relay->has_result = true;
    relay->result = (struct relay_result){true, signal_exit_code(name)};
}

static void close_cb(ssh_session session, ssh_channel channel, void *context)
{
    (void)session, (void)channel;
    ((struct relay *)context)->closed = true;
}

/* All of it at once, since any read reopens the whole window. */
static int fetch_held(struct relay *relay, struct output *output)
{
    size_t count = output->held;
    output->held = 0;
    relay->fetching = true;
    int got = ssh_channel_read(relay->channel, buffer_reserve(&output->backlog, count), count,
                               output != relay->outputs);
    relay->fetching = false;
    if (got > 0)
        buffer_grew(&output->backlog, got);
    return got == SSH_ERROR && !relay->closed ? -1 : 0;
}

/* With its reader gone, a stream's output is dropped. */
static int write_output(struct relay *relay, struct output *output)
{
    while (output->backlog.length || output->held) {
        if (!output->backlog.length && fetch_held(relay, output) < 0)
            return -1;
        size_t left = output->backlog.length - output->written;
        ssize_t count = write(output->fd, output->backlog.data + output->written, left);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            break;
        output->written += count < 0 ? left : (size_t)count;
        if (output->written < output->backlog.length)
            break;
        buffer_truncate(&output->backlog, 0);
        output->written = 0;
    }
    return 0;
}

static void read_input(struct relay *relay)
{
    ssize_t count = read(STDIN_FILENO, buffer_reserve(&relay->input, INPUT_BYTES), INPUT_BYTES);
    if (count > 0) {
        buffer_grew(&relay->input, count);
    } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
        relay->input_ended = true;
        ssh_channel_send_eof(relay->channel);
    }
}

/* Short while the peer's window is full, or keys are being exchanged. */
static void send_input(struct relay *relay)
{
    while (relay->input.length && !relay->closed) {
        size_t window = ssh_channel_window_size(relay->channel), length = relay->input.length;
        int count = window ? ssh_channel_write(relay->channel, relay->input.data,
                                               length < window ? length : window)
                           : 0;
        if (count <= 0)
            return;
        buffer_drop_front(&relay->input, count);
    }
}

static bool may_receive(const struct relay *relay)
{
    return !relay->closed && relay->outputs[0].held + relay->outputs[1].held < HELD_LIMIT_BYTES;
}

/* Several packets at a time, so that the reader is woken less often. */
static void receive(struct relay *relay)
{
    for (int i = 0; i < 32 && may_receive(relay); i++) {
        int status = ssh_event_dopoll(relay->event, 0);
        if (status == SSH_ERROR || is_gone(relay->session))
            relay->closed = true;
        if (status != SSH_OK || relay->outputs[0].backlog.length >= BACKLOG_BYTES)
            return;
    }
}

static int waiting_fd(const struct output *output)
{
    return output->backlog.length || output->held ? output->fd : -1;
}

/* Every call into libssh may take packets in, so what to wait for is worked out after the last. */
static int pump(struct relay *relay)
{
    for (;;) {
        if (write_output(relay, &relay->outputs[0]) < 0 ||
            write_output(relay, &relay->outputs[1]) < 0)
            return -1;
        send_input(relay);
        if (is_gone(relay->session))
            relay->closed = true;
        bool wants_input = !relay->closed && !relay->input_ended && !relay->input.length;
        struct pollfd fds[] = {may_receive(relay) ? socket_interest(relay->session)
                                                  : (struct pollfd){.fd = -1},
                               {wants_input ? STDIN_FILENO : -1, POLLIN, 0},
                               {waiting_fd(&relay->outputs[0]), POLLOUT, 0},
                               {waiting_fd(&relay->outputs[1]), POLLOUT, 0}};
        if (relay->closed && fds[2].fd < 0 && fds[3].fd < 0)
            return 0;
        if (poll(fds, COUNT_OF(fds), -1) < 0 && errno != EINTR)
            return -1;
        if (fds[0].revents)
            receive(relay);
        if (fds[1].revents && !relay->closed)
            read_input(relay);
    }
}

int relay_run(ssh_channel channel, const char *command, struct relay_result *result,
              struct error *error)
{
    struct relay relay = {.session = ssh_channel_get_session(channel),
                          .channel = channel,
                          .outputs = {{.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}}};
    struct ssh_channel_callbacks_struct callbacks = {.userdata = &relay,
                                                     .channel_data_function = data_cb,
                                                     .channel_exit_status_function = exit_status_cb,
                                                     .channel_exit_signal_function = exit_signal_cb,
                                                     .channel_close_function = close_cb};
    ssh_callbacks_init(&callbacks);
    ssh_set_channel_callbacks(channel, &callbacks);
    int status;
    while ((status = ssh_channel_request_exec(channel, command)) == SSH_AGAIN &&
           relay_wait(relay.session))
        continue;
    if (status != SSH_OK && !relay.has_result)
        return error_set(error, "sshd did not run the command: %s", ssh_get_error(relay.session));
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        fcntl(fd, F_SETFL, O_NONBLOCK);
    relay.event = ssh_event_new();
    bool whole = relay.event && ssh_event_add_session(relay.event, relay.session) == SSH_OK &&
                 pump(&relay) == 0 && relay.has_result;
    ssh_remove_channel_callbacks(channel, &callbacks);
    ssh_event_free(relay.event);
    buffer_free(&relay.input);
    buffer_free(&relay.outputs[0].backlog);
    buffer_free(&relay.outputs[1].backlog);
    *result = relay.result;
    return whole ? 0 : error_set(error, "the ssh connection was lost");
}
