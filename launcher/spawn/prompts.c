#include "launcher/spawn/prompts.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <termios.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/os/peer.h"
#include "launcher/spawn/askpass.h"

struct request {
    TAILQ_ENTRY(request) link;
    struct prompts *prompts;
    int fd;
    struct event *readable;
    bool arrived;
    struct askpass_question question;
};

struct passphrase {
    LIST_ENTRY(passphrase) link;
    char *question;
    char answer[ASKPASS_ANSWER_LIMIT_BYTES];
    size_t length;
    int32_t *given_to; /* whoever asks a second time found it wrong */
    size_t given_count;
};

struct prompts {
    struct children *children;
    int terminal_fd;
    int listener;
    struct sockaddr_un address;
    struct event *connecting;
    struct event *typed;
    TAILQ_HEAD(, request) requests;
    LIST_HEAD(, passphrase) passphrases;
    struct request *shown;
    struct termios saved;
    int64_t shown_at_ms;
    int64_t earlier_open_ms;
};

static void say(const struct prompts *prompts, const char *text)
{
    file_write_all(prompts->terminal_fd, text, strlen(text));
}

static void show(struct prompts *prompts, struct request *request)
{
    tcgetattr(prompts->terminal_fd, &prompts->saved);
    struct termios mode = prompts->saved;
    mode.c_iflag |= ICRNL;
    mode.c_lflag = (mode.c_lflag | ICANON) & ~(ECHO | ECHONL);
    if (request->question.kind == ASKPASS_VISIBLE)
        mode.c_lflag |= ECHO;
    tcsetattr(prompts->terminal_fd, TCSAFLUSH, &mode);
    say(prompts, request->question.text);
    prompts->shown = request;
    prompts->shown_at_ms = clock_now_ms();
    event_add(prompts->typed, NULL);
}

/* Flushing keeps half a password from reaching the shell. */
static void hide(struct prompts *prompts, bool line_ended)
{
    event_del(prompts->typed);
    tcsetattr(prompts->terminal_fd, TCSAFLUSH, &prompts->saved);
    if (!line_ended)
        say(prompts, "\n");
    prompts->earlier_open_ms = prompts_open_ms(prompts);
    prompts->shown = NULL;
}

static void drop(struct prompts *prompts, struct request *request)
{
    if (prompts->shown == request)
        hide(prompts, false);
    TAILQ_REMOVE(&prompts->requests, request, link);
    event_free(request->readable);
    close(request->fd);
    free(request);
}

static void forget(struct passphrase *passphrase)
{
    LIST_REMOVE(passphrase, link);
    explicit_bzero(passphrase->answer, sizeof passphrase->answer);
    free(passphrase->question);
    free(passphrase->given_to);
    free(passphrase);
}

static void give(struct passphrase *passphrase, const struct request *request)
{
    passphrase->given_to = xreallocarray(passphrase->given_to, passphrase->given_count + 1,
                                         sizeof *passphrase->given_to);
    passphrase->given_to[passphrase->given_count++] = request->question.asker;
    send(request->fd, passphrase->answer, passphrase->length, MSG_NOSIGNAL);
}

static bool answer_from_memory(struct prompts *prompts, const struct request *request)
{
    struct passphrase *known = LIST_FIRST(&prompts->passphrases);
    while (known && strcmp(known->question, request->question.text) != 0)
        known = LIST_NEXT(known, link);
    if (!known || request->question.kind != ASKPASS_PASSPHRASE)
        return false;
    for (size_t i = 0; i < known->given_count; i++)
        if (known->given_to[i] == request->question.asker) {
            forget(known);
            return false;
        }
    give(known, request);
    return true;
}

static void advance(struct prompts *prompts)
{
    struct request *request = TAILQ_FIRST(&prompts->requests), *next;
    for (; request && !prompts->shown; request = next) {
        next = TAILQ_NEXT(request, link);
        if (request->arrived && answer_from_memory(prompts, request))
            drop(prompts, request);
        else if (request->arrived)
            show(prompts, request);
    }
}

static void answer(struct prompts *prompts, const struct request *request, const char *line,
                   size_t length)
{
    if (request->question.kind != ASKPASS_PASSPHRASE) {
        send(request->fd, line, length, MSG_NOSIGNAL);
        return;
    }
    struct passphrase *passphrase = xcalloc(1, sizeof *passphrase);
    passphrase->question = xstrdup(request->question.text);
    memcpy(passphrase->answer, line, length);
    passphrase->length = length;
    LIST_INSERT_HEAD(&prompts->passphrases, passphrase, link);
    give(passphrase, request);
}

static void typed_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct prompts *prompts = context;
    struct request *request = prompts->shown;
    char line[ASKPASS_ANSWER_LIMIT_BYTES];
    ssize_t count = read(fd, line, sizeof line);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    bool whole = count > 0 && line[count - 1] == '\n';
    hide(prompts, whole && request->question.kind == ASKPASS_VISIBLE);
    if (whole)
        answer(prompts, request, line, count);
    explicit_bzero(line, sizeof line);
    drop(prompts, request);
    advance(prompts);
}

/* After its question, an asker has nothing to send but its end. */
static void request_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct request *request = context;
    struct prompts *prompts = request->prompts;
    struct askpass_question *question = &request->question;
    if (!request->arrived && recv(fd, question, sizeof *question, 0) == sizeof *question) {
        question->text[sizeof question->text - 1] = '\0';
        request->arrived = true;
    } else {
        drop(prompts, request);
    }
    advance(prompts);
}

/* Anybody can connect to an abstract socket; only what our own children run is heard. */
static bool is_ours(const struct prompts *prompts, int fd)
{
    pid_t pid;
    return peer_is_own_user(fd, &pid) && children_is_watched(prompts->children, getsid(pid));
}

static void connecting_cb(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct prompts *prompts = context;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 || !is_ours(prompts, fd)) {
        file_close(&fd);
        return;
    }
    struct request *request = xcalloc(1, sizeof *request);
    request->prompts = prompts;
    request->fd = fd;
    request->readable =
        event_new(children_base(prompts->children), fd, EV_READ | EV_PERSIST, request_cb, request);
    event_add(request->readable, NULL);
    TAILQ_INSERT_TAIL(&prompts->requests, request, link);
}

/* Binding with no name makes the kernel choose a free abstract one. */
static int start_listening(struct prompts *prompts)
{
    struct sockaddr *address = (struct sockaddr *)&prompts->address;
    address->sa_family = AF_UNIX;
    int fd = prompts->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, address, sizeof address->sa_family) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, address, &(socklen_t){sizeof prompts->address}) < 0)
        return -1;
    struct event_base *base = children_base(prompts->children);
    prompts->typed = event_new(base, prompts->terminal_fd, EV_READ | EV_PERSIST, typed_cb, prompts);
    prompts->connecting = event_new(base, fd, EV_READ | EV_PERSIST, connecting_cb, prompts);
    return event_add(prompts->connecting, NULL);
}

struct prompts *prompts_create(struct children *children, int terminal_fd, struct error *error)
{
    struct prompts *prompts = xcalloc(1, sizeof *prompts);
    *prompts = (struct prompts){.children = children, .terminal_fd = terminal_fd, .listener = -1};
    TAILQ_INIT(&prompts->requests);
    if (terminal_fd >= 0 && start_listening(prompts) < 0) {
        error_write_errno(error, "cannot listen for ssh's questions");
        prompts_destroy(prompts);
        return NULL;
    }
    return prompts;
}

void prompts_destroy(struct prompts *prompts)
{
    if (!prompts)
        return;
    for (struct request *request = TAILQ_FIRST(&prompts->requests), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        drop(prompts, request);
    }
    for (struct passphrase *known = LIST_FIRST(&prompts->passphrases), *next; known; known = next) {
        next = LIST_NEXT(known, link);
        forget(known);
    }
    if (prompts->connecting) {
        event_free(prompts->connecting);
        event_free(prompts->typed);
    }
    file_close(&prompts->listener);
    free(prompts);
}

void prompts_route(const struct prompts *prompts, struct strv *env)
{
    const char *required = strv_getenv(env, "SSH_ASKPASS_REQUIRE");
    bool user_has_own =
        strv_getenv(env, "SSH_ASKPASS") && required && strcmp(required, "never") != 0;
    if (prompts->terminal_fd < 0 || user_has_own)
        return;
    strv_setenv(env, "SSH_ASKPASS", "/proc/%d/exe", getpid());
    strv_setenv(env, "SSH_ASKPASS_REQUIRE", "force");
    strv_setenv(env, ASKPASS_SOCKET_VARIABLE, "%s", prompts->address.sun_path + 1);
    if (!strv_getenv(env, "DISPLAY")) /* what OpenSSH before 8.4 goes by */
        strv_setenv(env, "DISPLAY", "none");
}

int64_t prompts_open_ms(const struct prompts *prompts)
{
    return prompts->earlier_open_ms + (prompts->shown ? clock_now_ms() - prompts->shown_at_ms : 0);
}
