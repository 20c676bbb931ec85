#include "launcher/agent/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/agent/last_words.h"
#include "launcher/agent/log_folders.h"
#include "launcher/core/streams.h"
#include "launcher/os/logfile.h"

enum { CHUNK_BYTES = 65536, LEAD_BYTES = 256 << 10 };

struct stream {
    struct rank_output *owner;
    int number; /* 1 or 2 */
    int fd;     /* -1 after its end */
    struct event *readable;
    struct logfile log;
    struct last_words tail;
    struct log_filter *filter;
    bool is_shown, sent_end;
    int64_t sent, served;
    int64_t allowed_lead; /* more than LEAD_BYTES while a backlog is being caught up */
};

struct rank_output {
    struct rank_output *next;
    struct output *output;
    int attempt, rank, local_rank;
    char *folder;
    bool has_ended;
    struct stream streams[2];
};

struct output {
    struct event_base *base;
    struct session *session;
    const struct job *job;
    char *root;
    struct rank_output *ranks; /* oldest first */
    int64_t servings;
    bool is_hurried, reported_failure;
    char chunk[CHUNK_BYTES];
};

static void send_bytes(struct stream *stream, const char *bytes, size_t length)
{
    const struct rank_output *owner = stream->owner;
    session_send(owner->output->session, (struct channel_message){.type = CHANNEL_OUTPUT,
                                                                  .number = owner->rank,
                                                                  .local_rank = owner->local_rank,
                                                                  .code = stream->number,
                                                                  .bytes = {bytes, length}});
    stream->sent += (int64_t)length;
}

/* An attempt's output waits for all of the one before. */
static bool has_turn(const struct stream *stream)
{
    return stream->owner->attempt == stream->owner->output->ranks->attempt;
}

static void update_pause(struct stream *stream)
{
    const struct output *output = stream->owner->output;
    int64_t lead = stream->log.total - stream->sent;
    bool must_keep_up = session_has_reader(output->session) && !output->is_hurried;
    if (!must_keep_up || lead + LEAD_BYTES < stream->allowed_lead)
        stream->allowed_lead = lead + LEAD_BYTES;
    if (stream->fd < 0)
        return;
    bool is_ahead = stream->log.failure ? lead || !session_has_room(output->session)
                                        : lead >= stream->allowed_lead;
    if (stream->is_shown && must_keep_up && is_ahead)
        event_del(stream->readable);
    else
        event_add(stream->readable, NULL);
}

static void report_failure(struct stream *stream)
{
    struct output *output = stream->owner->output;
    if (stream->log.failure && stream->log.path && !output->reported_failure) {
        output->reported_failure = true;
        session_say(output->session, CHANNEL_NODE_NOTICE, "cannot write the logs in %s: %s",
                    output->root, strerror(stream->log.failure));
    }
}

static void close_pipe(struct stream *stream)
{
    if (stream->readable)
        event_del(stream->readable);
    file_close(&stream->fd);
}

static ssize_t take_chunk(struct stream *stream)
{
    struct output *output = stream->owner->output;
    ssize_t got = read(stream->fd, output->chunk, sizeof output->chunk);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        close_pipe(stream);
    if (got <= 0)
        return 0;
    bool is_current = stream->sent == stream->log.total && has_turn(stream);
    logfile_append(&stream->log, output->chunk, (size_t)got);
    last_words_add(&stream->tail, output->chunk, (size_t)got);
    log_filter_feed(stream->filter, output->chunk, (size_t)got);
    report_failure(stream);
    bool has_no_other_way = stream->log.failure && session_has_reader(output->session) &&
                            !output->is_hurried; /* the pause bounds this */
    if (!stream->is_shown)
        stream->sent = stream->log.total;
    else if (is_current && (session_has_room(output->session) || has_no_other_way))
        send_bytes(stream, output->chunk, (size_t)got);
    return got;
}

static void readable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct stream *stream = context;
    take_chunk(stream);
    update_pause(stream);
}

/* Only what is there now: a descendant may go on writing for ever. */
static void take_pending(struct stream *stream)
{
    int pending = 0;
    if (stream->fd >= 0)
        ioctl(stream->fd, FIONREAD, &pending);
    for (ssize_t got; pending > 0 && (got = take_chunk(stream)) > 0;)
        pending -= (int)got;
}

static bool send_backlog(struct stream *stream)
{
    struct output *output = stream->owner->output;
    if (stream->sent == stream->log.total) {
        bool is_due = stream->owner->has_ended && !stream->sent_end;
        if (is_due && stream->sent && stream->is_shown)
            send_bytes(stream, "", 0);
        stream->sent_end |= is_due;
        return is_due;
    }
    if (!session_has_room(output->session))
        return false;
    int64_t wanted = stream->sent;
    size_t got = logfile_read(&stream->log, &stream->sent, output->chunk, sizeof output->chunk);
    if (stream->sent > wanted) {
        send_bytes(stream, "", 0); /* so that two half lines are not joined */
        session_say(output->session, CHANNEL_NOTICE,
                    "%" PRId64 " bytes of rank %d's %s on %s are missing here: its files hold only "
                    "the newest, and nobody was reading",
                    stream->sent - wanted, stream->owner->rank,
                    stream->number == 1 ? "stdout" : "stderr", output->job->host);
    }
    if (got)
        send_bytes(stream, output->chunk, got);
    return true;
}

static void rank_output_destroy(struct rank_output *rank)
{
    for (struct stream *stream = rank->streams; stream < rank->streams + 2; stream++) {
        close_pipe(stream);
        if (stream->readable)
            event_free(stream->readable);
        logfile_close(&stream->log);
        last_words_free(&stream->tail);
        log_filter_destroy(stream->filter);
    }
    free(rank->folder);
    free(rank);
}

/* The stream that was served longest ago goes first, so that a flood starves no other. */
static bool pump_once(struct output *output)
{
    struct stream *next = NULL;
    for (struct rank_output *rank = output->ranks; rank && has_turn(rank->streams);
         rank = rank->next)
        for (struct stream *stream = rank->streams; stream < rank->streams + 2; stream++)
            if ((stream->sent < stream->log.total || (rank->has_ended && !stream->sent_end)) &&
                (!next || stream->served < next->served))
                next = stream;
    if (next)
        next->served = ++output->servings;
    return next && send_backlog(next);
}

void output_pump(struct output *output)
{
    for (bool moved = true; moved;) {
        moved = pump_once(output);
        struct rank_output *first = output->ranks;
        if (first && first->streams[0].sent_end && first->streams[1].sent_end) {
            output->ranks = first->next;
            rank_output_destroy(first);
            moved = true;
        }
    }
    for (struct rank_output *rank = output->ranks; rank; rank = rank->next)
        for (size_t i = 0; i < COUNT_OF(rank->streams); i++)
            update_pause(&rank->streams[i]);
}

/* Returns the rank's end of the pipe. */
static int open_stream(struct rank_output *rank, int number)
{
    struct output *output = rank->output;
    struct stream *stream = &rank->streams[number - 1];
    const char *name = number == 1 ? "stdout" : "stderr";
    *stream = (struct stream){.owner = rank,
                              .number = number,
                              .fd = -1,
                              .is_shown = streams_is_shown(output->job, rank->local_rank, number),
                              .allowed_lead = LEAD_BYTES};
    logfile_open(&stream->log, rank->folder ? xasprintf("%s/%s.log", rank->folder, name) : NULL,
                 log_folders_are_users(output->job) ? 0 : LOGFILE_CAP_BYTES);
    stream->filter =
        log_filter_create(output->job, rank->folder, rank->rank, rank->local_rank, number);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    stream->fd = ends[0];
    evutil_make_socket_nonblocking(stream->fd);
    stream->readable = event_new(output->base, ends[0], EV_READ | EV_PERSIST, readable_cb, stream);
    event_add(stream->readable, NULL);
    return ends[1];
}

struct rank_output *output_add_rank(struct output *output, int attempt, int rank, int local_rank,
                                    int fds[2], struct error *error)
{
    struct rank_output *added = xcalloc(1, sizeof *added), **end = &output->ranks;
    *added =
        (struct rank_output){.output = output,
                             .attempt = attempt,
                             .rank = rank,
                             .local_rank = local_rank,
                             .folder = log_folders_make_rank(output->root, attempt, local_rank)};
    while (*end)
        end = &(*end)->next;
    *end = added;
    fds[0] = open_stream(added, 1);
    fds[1] = open_stream(added, 2);
    if (fds[0] >= 0 && fds[1] >= 0)
        return added;
    error_write_errno(error, "cannot make pipes for the rank");
    file_close(&fds[0]);
    file_close(&fds[1]);
    return NULL;
}

const char *output_folder(const struct rank_output *rank)
{
    return rank->folder;
}

void output_testify(struct rank_output *rank, int64_t stopped_ms, struct rank_exit *exit,
                    struct arena *arena)
{
    take_pending(&rank->streams[0]);
    take_pending(&rank->streams[1]);
    last_words_testify(&rank->streams[0].tail, &rank->streams[1].tail, stopped_ms, exit, arena);
    exit->log_path = rank->folder;
}

void output_end_attempt(struct output *output)
{
    for (struct rank_output *rank = output->ranks; rank; rank = rank->next) {
        for (size_t i = 0; i < COUNT_OF(rank->streams); i++) {
            take_pending(&rank->streams[i]);
            close_pipe(&rank->streams[i]);
        }
        rank->has_ended = true;
    }
    output_set_hurry(output, false);
}

void output_set_hurry(struct output *output, bool is_hurried)
{
    output->is_hurried = is_hurried;
    output_pump(output);
}

bool output_is_sent(const struct output *output)
{
    return !output->ranks;
}

struct output *output_create(struct event_base *base, struct session *session,
                             const struct job *job, const struct strv *env, struct error *error)
{
    char *root;
    if (log_folders_make_root(job, env, &root, error) < 0)
        return NULL;
    struct output *output = xcalloc(1, sizeof *output);
    output->base = base;
    output->session = session;
    output->job = job;
    output->root = root;
    return output;
}

void output_destroy(struct output *output)
{
    if (!output)
        return;
    for (struct rank_output *rank = output->ranks, *next; rank; rank = next) {
        next = rank->next;
        rank_output_destroy(rank);
    }
    if (output->root)
        rmdir(output->root); /* if no rank ever started */
    free(output->root);
    free(output);
}
