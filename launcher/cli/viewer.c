#include "launcher/cli/viewer.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/reader.h"
#include "launcher/keeper/view_protocol.h"

enum { READ_BYTES = 256 << 10, BACKGROUND_POLL_MS = 500 };

static const int HANDLED[] = {SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2};

/* Signal handlers speak to the keeper themselves, since the main line may be stuck in a write. */
static int keeper = -1;
static volatile sig_atomic_t interrupts;

struct screen {
    enum viewer_role role;
    bool is_terminal;
    struct buffer live;
    bool is_drawn;
    bool is_broken[3], said_failure;
};

static sigset_t handled_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(HANDLED); i++)
        sigaddset(&set, HANDLED[i]);
    return set;
}

static void tell(enum view_kind kind, int number)
{
    const uint8_t frame[] = {2, 0, 0, 0, kind, (uint8_t)number};
    file_write_all(keeper, frame, sizeof frame);
}

static void signal_handler(int number)
{
    int saved_errno = errno;
    tell(number == SIGHUP ? VIEW_HANGUP : VIEW_SIGNAL, number);
    if (number == SIGHUP)
        _exit(128 + SIGHUP);
    interrupts += number == SIGINT || number == SIGQUIT;
    errno = saved_errno;
}

void viewer_hold_signals(void)
{
    sigset_t set = handled_signals();
    sigprocmask(SIG_BLOCK, &set, NULL);
}

static void take_signals(void)
{
    struct sigaction action = {.sa_handler = signal_handler, .sa_mask = handled_signals()}, old;
    for (size_t i = 0; i < COUNT_OF(HANDLED); i++) {
        sigaction(HANDLED[i], NULL, &old);
        if (HANDLED[i] != SIGHUP || old.sa_handler != SIG_IGN) /* nohup */
            sigaction(HANDLED[i], &action, NULL);
    }
    sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);
}

/* After a second Ctrl-C, a reader that is not reading no longer holds us. */
static void write_out(struct screen *screen, int fd, const char *bytes, size_t length)
{
    struct pollfd output = {.fd = fd, .events = POLLOUT};
    while (length && !screen->is_broken[fd]) {
        if (interrupts > 1 && poll(&output, 1, BACKGROUND_POLL_MS) == 0) {
            screen->is_broken[fd] = true;
            return;
        }
        size_t most = interrupts > 1 && length > PIPE_BUF ? PIPE_BUF : length;
        ssize_t written = write(fd, bytes, most);
        if (written >= 0) {
            bytes += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&output, 1, -1);
        } else if (errno == EPIPE || errno == EIO) {
            screen->is_broken[fd] = true;
            if (errno == EIO)
                raise(SIGHUP);
            else if (screen->role == VIEWER_OWNER)
                tell(VIEW_SIGNAL, SIGPIPE); /* as any command at the head of a pipe would end */
            else
                _exit(128 + SIGPIPE);
        } else if (errno != EINTR) {
            if (!screen->said_failure)
                dprintf(STDERR_FILENO,
                        "ddlaunch: cannot write the output, and the job goes on: %s\n",
                        strerror(errno));
            screen->said_failure = true;
            return;
        }
    }
}

static void erase_live_line(struct screen *screen)
{
    static const char ERASE[] = "\r\033[K";
    if (screen->is_drawn)
        write_out(screen, STDERR_FILENO, ERASE, strlen(ERASE));
    screen->is_drawn = false;
}

/* With wrapping off, so that it stays one line, which can be erased. */
static void draw_live_line(struct screen *screen)
{
    if (!screen->is_terminal || screen->is_drawn || !screen->live.length)
        return;
    struct buffer text = {0};
    buffer_printf(&text, "\033[?7l%s\033[?7h", screen->live.data);
    write_out(screen, STDERR_FILENO, text.data, text.length);
    buffer_free(&text);
    screen->is_drawn = true;
}

/* Returns the exit status once there is one. */
static int take_frame(struct screen *screen, struct reader *frame, bool *wants_input)
{
    enum view_kind kind = reader_u8(frame);
    const char *bytes = (const char *)frame->next;
    if (kind == VIEW_WANT_INPUT) {
        *wants_input = true;
        return -1;
    }
    erase_live_line(screen);
    buffer_truncate(&screen->live, kind == VIEW_STDOUT || kind == VIEW_STDERR ? SIZE_MAX : 0);
    if (kind == VIEW_LIVE_LINE)
        buffer_add(&screen->live, bytes, frame->left);
    else if (kind == VIEW_STDOUT || kind == VIEW_STDERR)
        write_out(screen, kind == VIEW_STDOUT ? STDOUT_FILENO : STDERR_FILENO, bytes, frame->left);
    return kind == VIEW_EXIT ? reader_u8(frame) : -1;
}

static int take_frames(struct screen *screen, struct buffer *in, bool *wants_input)
{
    struct reader reader = reader_over(in->data, in->length);
    size_t left = in->length;
    int status = -1;
    while (status < 0) {
        size_t length = reader_u32(&reader);
        const void *bytes = reader_bytes(&reader, length);
        if (!bytes)
            break;
        struct reader frame = reader_over(bytes, length);
        status = take_frame(screen, &frame, wants_input);
        left = reader.left;
    }
    buffer_drop_front(in, in->length - left);
    draw_live_line(screen);
    return status;
}

static void pass_input(struct screen *screen)
{
    char bytes[VIEW_INPUT_BYTES];
    ssize_t got = TEMP_FAILURE_RETRY(read(STDIN_FILENO, bytes, sizeof bytes));
    size_t length = got > 0 ? (size_t)got : 0;
    struct buffer frame = {0};
    buffer_add_u32(&frame, (uint32_t)length + 1);
    buffer_add_u8(&frame, isatty(STDIN_FILENO) ? VIEW_TYPED : VIEW_INPUT);
    buffer_add(&frame, bytes, length);
    if (isatty(STDIN_FILENO)) {
        buffer_truncate(&screen->live, 0);
        screen->is_drawn = false;
    }
    sigset_t set = handled_signals();
    sigprocmask(SIG_BLOCK, &set, NULL);
    file_write_all(keeper, frame.data, frame.length);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    buffer_free(&frame);
}

/* Reading the terminal from the background would stop us. */
static bool is_in_background(void)
{
    pid_t foreground = tcgetpgrp(STDIN_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

int viewer_run(int keeper_fd, enum viewer_role role)
{
    struct screen screen = {.role = role, .is_terminal = isatty(STDERR_FILENO)};
    struct buffer in = {0};
    bool wants_input = false;
    int status = -1;
    keeper = keeper_fd;
    if (role != VIEWER_GUEST)
        take_signals();
    if (role != VIEWER_OWNER)
        tell(role == VIEWER_GUEST ? VIEW_WATCH : VIEW_SIGNAL, SIGTERM);
    while (status < 0) {
        bool reads = wants_input && !is_in_background();
        struct pollfd fds[] = {{keeper, POLLIN, 0}, {reads ? STDIN_FILENO : -1, POLLIN, 0}};
        if (poll(fds, COUNT_OF(fds), BACKGROUND_POLL_MS) < 0)
            continue;
        while (waitpid(-1, NULL, WNOHANG) >
               0) /* as a container's first process, we inherit orphans */
            ;
        if (fds[1].revents && !is_in_background()) {
            wants_input = false;
            pass_input(&screen);
        }
        if (!fds[0].revents)
            continue;
        ssize_t got = TEMP_FAILURE_RETRY(read(keeper, buffer_reserve(&in, READ_BYTES), READ_BYTES));
        if (got <= 0)
            break;
        buffer_grew(&in, (size_t)got);
        status = take_frames(&screen, &in, &wants_input);
    }
    erase_live_line(&screen);
    buffer_free(&screen.live);
    buffer_free(&in);
    return status < 0 ? VIEWER_KEEPER_DIED : status;
}
