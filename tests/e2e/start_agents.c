/* start_agents PROGRAM HOST...: starts any program as the agent, gives it this standard input, a
 * file, and copies its output. Each session's end is a line on standard error. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/os/process.h"
#include "launcher/spawn/agent_start.h"

struct session {
    struct host host;
    struct event *writable;
    struct event *readable;
    off_t sent_bytes;
};

static struct event_base *base;
static int unfinished, failures;

static void finish_one(void)
{
    if (--unfinished == 0)
        event_base_loopbreak(base);
}

static void close_event(struct event **event)
{
    int fd = event_get_fd(*event);
    event_free(*event);
    *event = NULL;
    close(fd);
    finish_one();
}

static void writable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct session *session = context;
    char bytes[1 << 16];
    ssize_t count = pread(STDIN_FILENO, bytes, sizeof bytes, session->sent_bytes);
    if (count > 0 && (count = write(fd, bytes, count)) > 0)
        session->sent_bytes += count;
    else if (count == 0 || errno != EAGAIN)
        close_event(&session->writable);
}

static void readable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct session *session = context;
    char bytes[1 << 16];
    ssize_t count = read(fd, bytes, sizeof bytes);
    if (count <= 0 || file_write_all(STDOUT_FILENO, bytes, count) < 0)
        close_event(&session->readable);
}

static void ready_cb(void *context, int to_agent, int from_agent)
{
    struct session *session = context;
    session->writable = event_new(base, to_agent, EV_WRITE | EV_PERSIST, writable_cb, session);
    session->readable = event_new(base, from_agent, EV_READ | EV_PERSIST, readable_cb, session);
    event_add(session->writable, NULL);
    event_add(session->readable, NULL);
    unfinished += 2;
}

static void warned_cb(void *context, const char *warning)
{
    fprintf(stderr, "%s: %s\n", ((struct session *)context)->host.name, warning);
}

static void ended_cb(void *context, int exit_code, const char *why)
{
    fprintf(stderr, "%s: %d: %s\n", ((struct session *)context)->host.name, exit_code, why);
    failures += exit_code != 0;
    finish_one();
}

int main(int argc, char **argv)
{
    static const struct agent_start_handlers handlers = {ready_cb, ended_cb, warned_cb};
    askpass_dispatch(argc, argv);
    process_init();
    base = event_base_new();
    struct children *children = children_create(base);
    const char *timeout = getenv("CONNECT_TIMEOUT_MS");
    struct agent_starter_options options = {argv[1], isatty(STDERR_FILENO) ? STDERR_FILENO : -1, 32,
                                            strtol(timeout ? timeout : "60000", NULL, 10), NULL};
    struct error error;
    struct agent_starter *starter = agent_starter_create(children, &options, &error);
    if (!starter) {
        fprintf(stderr, "%s\n", error.text);
        return 2;
    }
    struct session *sessions = xcalloc(argc, sizeof *sessions);
    for (int i = 2; i < argc; i++, unfinished++) {
        sessions[i].host.name = argv[i];
        agent_start_ssh(starter, &sessions[i].host, &handlers, &sessions[i]);
    }
    event_base_dispatch(base);
    agent_starter_destroy(starter);
    children_destroy(children);
    event_base_free(base);
    free(sessions);
    return failures > 0;
}
