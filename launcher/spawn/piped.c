#include "launcher/spawn/piped.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/os/process.h"

/* Only a pipe that fills is enlarged, since the kernel limits the total size of a user's pipes. */
enum { USUAL_PIPE_BYTES = 64 << 10, LARGE_PIPE_BYTES = 256 << 10, LAST_READS = 4 };

struct end {
    int ours;
    int theirs;
    struct event *readable;
    bool enlarged;
};

struct piped {
    struct children *children;
    struct piped_options options;
    const struct piped_handlers *handlers;
    void *context;
    struct end input;
    struct end streams[PIPED_STREAMS];
    pid_t pid; /* 0 unless it runs */
    int wait_status;
    bool in_callback;
    bool destroyed;
};

static void close_end(struct end *end)
{
    if (end->readable)
        event_free(end->readable);
    end->readable = NULL;
    file_close(&end->ours);
    file_close(&end->theirs);
}

void piped_signal(const struct piped *piped, int number)
{
    if (piped->pid && kill(-piped->pid, number) < 0)
        kill(piped->pid, number); /* it has not made its group yet */
}

void piped_destroy(struct piped *piped)
{
    if (!piped)
        return;
    if (piped->pid) {
        piped_signal(piped, SIGKILL);
        children_forget(piped->children, piped->pid);
        piped->pid = 0;
    }
    close_end(&piped->input);
    for (int i = 0; i < PIPED_STREAMS; i++)
        close_end(&piped->streams[i]);
    piped->destroyed = true;
    if (!piped->in_callback)
        free(piped);
}

/* True if there may be more. */
static bool read_stream(struct piped *piped, enum piped_stream stream)
{
    static char bytes[LARGE_PIPE_BYTES];
    struct end *end = &piped->streams[stream];
    if (end->ours < 0)
        return false;
    ssize_t count = read(end->ours, bytes, sizeof bytes);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        close_end(end);
    if (count <= 0)
        return false;
    if (count >= USUAL_PIPE_BYTES && !end->enlarged) {
        fcntl(end->ours, F_SETPIPE_SZ, LARGE_PIPE_BYTES);
        end->enlarged = true;
    }
    piped->handlers->data(piped->context, stream, bytes, count);
    return true;
}

static void leave_callback(struct piped *piped)
{
    bool open = piped->streams[PIPED_OUT].ours >= 0 || piped->streams[PIPED_ERR].ours >= 0;
    if (!piped->destroyed && !piped->pid && !(piped->options.until_eof && open)) {
        for (int i = 0; i < PIPED_STREAMS; i++)
            close_end(&piped->streams[i]);
        piped->handlers->exited(piped->context, piped->wait_status);
    }
    piped->in_callback = false;
    if (piped->destroyed)
        free(piped);
}

static void readable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct piped *piped = context;
    piped->in_callback = true;
    for (int i = 0; i < PIPED_STREAMS; i++)
        if (piped->streams[i].ours == fd)
            read_stream(piped, i);
    leave_callback(piped);
}

/* The pipes may stay open, in a master connection that ssh left behind for one. */
static void exited_cb(void *context, pid_t pid, int wait_status)
{
    (void)pid;
    struct piped *piped = context;
    piped->pid = 0;
    piped->wait_status = wait_status;
    piped->in_callback = true;
    for (int i = PIPED_STREAMS - 1; i >= 0; i--)
        for (int reads = 0; reads < LAST_READS && read_stream(piped, i);)
            reads++;
    leave_callback(piped);
}

static int open_end(struct end *end, bool we_write)
{
    int fds[2];
    if (pipe2(fds, O_CLOEXEC) < 0)
        return -1;
    end->ours = fds[we_write];
    end->theirs = fds[!we_write];
    return fcntl(end->ours, F_SETFL, O_NONBLOCK);
}

struct piped *piped_create(struct children *children, struct piped_options options,
                           const struct piped_handlers *handlers, void *context,
                           struct error *error)
{
    const struct end none = {.ours = -1, .theirs = PROCESS_NULL};
    struct piped *piped = xcalloc(1, sizeof *piped);
    *piped = (struct piped){.children = children,
                            .options = options,
                            .handlers = handlers,
                            .context = context,
                            .input = none,
                            .streams = {none, none, none}};
    if ((options.input && open_end(&piped->input, true) < 0) ||
        open_end(&piped->streams[PIPED_OUT], false) < 0 ||
        open_end(&piped->streams[PIPED_ERR], false) < 0 ||
        (options.report && open_end(&piped->streams[PIPED_REPORT], false) < 0)) {
        error_write_errno(error, "cannot make a pipe");
        piped_destroy(piped);
        return NULL;
    }
    return piped;
}

char *piped_report_path(const struct piped *piped)
{
    return xasprintf("/proc/%d/fd/%d", getpid(), piped->streams[PIPED_REPORT].theirs);
}

static struct process_options child_options(const struct piped *piped, void *context)
{
    const struct end *streams = piped->streams;
    return (struct process_options){
        .stdio = {piped->input.theirs, streams[PIPED_OUT].theirs, streams[PIPED_ERR].theirs},
        .extra_fd = piped->options.report ? streams[PIPED_REPORT].theirs : 0,
        .new_session = true,
        .death_signal = SIGKILL,
        .context = context};
}

static int watch(struct piped *piped, pid_t pid)
{
    if (pid < 0)
        return -1;
    piped->pid = pid;
    children_watch(piped->children, pid, exited_cb, piped);
    file_close(&piped->input.theirs);
    for (int i = 0; i < PIPED_STREAMS; i++) {
        struct end *end = &piped->streams[i];
        if (end->ours < 0)
            continue;
        if (i != PIPED_REPORT)
            file_close(&end->theirs);
        end->readable = event_new(children_base(piped->children), end->ours, EV_READ | EV_PERSIST,
                                  readable_cb, piped);
        event_add(end->readable, NULL);
    }
    return 0;
}

int piped_start(struct piped *piped, char *const *argv, char *const *env, struct error *error)
{
    struct process_options options = child_options(piped, NULL);
    return watch(piped, process_start(argv, env, &options, error));
}

int piped_fork(struct piped *piped, int (*body)(void *context), void *context, struct error *error)
{
    struct process_options options = child_options(piped, context);
    return watch(piped, process_fork(body, &options, error));
}

int piped_input(const struct piped *piped)
{
    return piped->input.ours;
}

void piped_release(struct piped *piped, int *input, int *output)
{
    struct end *out = &piped->streams[PIPED_OUT];
    *input = piped->input.ours;
    *output = out->ours;
    piped->input.ours = out->ours = -1;
    close_end(out);
}
