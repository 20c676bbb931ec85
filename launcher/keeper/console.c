#include "launcher/keeper/console.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "launcher/core/streams.h"
#include "launcher/os/lines.h"
#include "rendezvous/timer.h"

enum {
    REFRESH_MS = 50,
    ACTIVE_MS = 3000, /* a bar that has not moved for this long gives way to one that moves */
    BAR_PRINT_MS = 10000,
    LIVE_LIMIT_BYTES = 2048,
};

struct stream {
    LIST_ENTRY(stream) entries; /* while it has unfinished text */
    bool is_listed;
    struct lines lines;
    enum view_kind kind;
    int rank;
    bool is_bar;
    int64_t changed_ms, printed_ms;
};

struct host_streams {
    struct stream **items; /* by local rank and stream */
    size_t count;
};

struct console {
    const struct launch *launch;
    struct viewers *viewers;
    struct host_streams *hosts;
    LIST_HEAD(, stream) unfinished;
    struct timer *refresh;
    const struct stream *shown; /* on the live line */
    struct buffer out;
};

static void emit(struct console *console, const struct stream *stream)
{
    if (console->out.length)
        viewers_send(console->viewers, stream->kind, console->out.data, console->out.length);
    buffer_truncate(&console->out, 0);
}

static void add_state(struct buffer *out, const struct stream *stream)
{
    const struct buffer *text = lines_unfinished(&stream->lines);
    buffer_add_text(out, stream->lines.label);
    buffer_add(out, text->data, text->length < LIVE_LIMIT_BYTES ? text->length : LIVE_LIMIT_BYTES);
}

static bool deserves_live_line(const struct stream *a, const struct stream *b, int64_t now_ms)
{
    bool a_moves = now_ms - a->changed_ms < ACTIVE_MS, b_moves = now_ms - b->changed_ms < ACTIVE_MS;
    return a_moves && b_moves ? a->rank < b->rank : a->changed_ms > b->changed_ms;
}

static void show_live(struct console *console, const struct stream *stream)
{
    struct buffer text = {0};
    if (stream)
        add_state(&text, stream);
    console->shown = stream;
    viewers_send(console->viewers, VIEW_LIVE_LINE, text.data, text.length);
    buffer_free(&text);
}

static void refresh_cb(void *context)
{
    struct console *console = context;
    int64_t now_ms = clock_now_ms();
    struct stream *stream, *chosen = NULL;
    LIST_FOREACH(stream, &console->unfinished, entries)
    {
        if (!chosen || deserves_live_line(stream, chosen, now_ms))
            chosen = stream;
        if (!console->launch->job.has_terminal && stream->is_bar &&
            stream->changed_ms > stream->printed_ms &&
            now_ms - stream->printed_ms >= BAR_PRINT_MS) {
            stream->printed_ms = now_ms;
            add_state(&console->out, stream);
            buffer_add_text(&console->out, "\n");
            emit(console, stream);
        }
    }
    show_live(console, chosen);
}

static void update_listing(struct console *console, struct stream *stream)
{
    bool has_text = lines_unfinished(&stream->lines)->length > 0;
    if ((has_text || stream->is_listed) && !timer_is_set(console->refresh))
        timer_once(console->refresh, REFRESH_MS);
    if (stream == console->shown && (console->out.length || !has_text))
        show_live(console, NULL); /* or the old state would be drawn again below its own end */
    if (has_text && !stream->is_listed)
        LIST_INSERT_HEAD(&console->unfinished, stream, entries);
    else if (!has_text && stream->is_listed)
        LIST_REMOVE(stream, entries);
    stream->is_listed = has_text;
}

static void close_stream(struct console *console, struct stream **slot)
{
    struct stream *stream = *slot;
    if (!stream)
        return;
    lines_flush(&stream->lines, &console->out);
    update_listing(console, stream);
    emit(console, stream);
    lines_free(&stream->lines);
    free(stream);
    *slot = NULL;
}

static char *make_label(const struct launch *launch, size_t host, int world_size,
                        const struct channel_message *output)
{
    if (launch->acts_as_torchrun && streams_is_teed(&launch->job, output->local_rank, output->code))
        return streams_tee_prefix(&launch->job, launch->hosts.items[host].name, output->number,
                                  output->local_rank);
    if (launch->acts_as_torchrun && (output->code == 1 || world_size == 1))
        return xstrdup("");
    return xasprintf("[%s:%d] ", launch->hosts.items[host].name, output->number);
}

static struct stream *open_stream(const struct launch *launch, size_t host, int world_size,
                                  const struct channel_message *output)
{
    struct stream *stream = xcalloc(1, sizeof *stream);
    char *label = make_label(launch, host, world_size, output);
    /* Unlabelled output in a file or a pipe may be data, where \r means itself. */
    lines_init(&stream->lines, label,
               *label || launch->stdout_is_terminal ? LINES_LAST_STATE : LINES_VERBATIM);
    stream->kind = output->code == 1 ? VIEW_STDOUT : VIEW_STDERR;
    stream->rank = output->number;
    stream->printed_ms = clock_now_ms();
    free(label);
    return stream;
}

static struct stream **find_slot(struct host_streams *streams, const struct channel_message *output)
{
    size_t at = 2 * (size_t)output->local_rank + (output->code != 1);
    if (at >= streams->count)
        streams->items = xreallocarray(streams->items, at + 1, sizeof *streams->items);
    while (streams->count <= at)
        streams->items[streams->count++] = NULL;
    return &streams->items[at];
}

void console_output(struct console *console, size_t host, int world_size,
                    const struct channel_message *output)
{
    struct stream **slot = find_slot(&console->hosts[host], output);
    const struct blob *bytes = &output->bytes;
    if (!bytes->length) {
        close_stream(console, slot);
        return;
    }
    if (!*slot)
        *slot = open_stream(console->launch, host, world_size, output);
    struct stream *stream = *slot;
    if (world_size == 1 && !stream->lines.label_length) {
        viewers_send(console->viewers, stream->kind, bytes->data,
                     bytes->length); /* nothing to mix */
        return;
    }
    lines_feed(&stream->lines, bytes->data, bytes->length, &console->out);
    stream->changed_ms = clock_now_ms();
    stream->is_bar =
        stream->lines.mode == LINES_LAST_STATE &&
        ((stream->is_bar && !console->out.length) || memchr(bytes->data, '\r', bytes->length));
    update_listing(console, stream);
    emit(console, stream);
}

void console_close_host(struct console *console, size_t host)
{
    for (size_t i = 0; i < console->hosts[host].count; i++)
        close_stream(console, &console->hosts[host].items[i]);
}

void console_forget_prompt(struct console *console)
{
    for (struct stream *stream = LIST_FIRST(&console->unfinished), *next; stream; stream = next) {
        next = LIST_NEXT(stream, entries);
        if (stream->rank != 0 || stream->is_bar || !console->launch->job.has_terminal)
            continue;
        lines_flush(&stream->lines, &console->out);
        buffer_truncate(&console->out, 0);
        update_listing(console, stream);
    }
}

struct console *console_create(struct event_base *base, const struct launch *launch,
                               struct viewers *viewers)
{
    struct console *console = xcalloc(1, sizeof *console);
    *console = (struct console){.launch = launch,
                                .viewers = viewers,
                                .hosts = xcalloc(launch->hosts.count, sizeof *console->hosts),
                                .refresh = timer_new(base, refresh_cb, console)};
    return console;
}

void console_destroy(struct console *console)
{
    for (size_t host = 0; host < console->launch->hosts.count; host++) {
        console_close_host(console, host);
        free(console->hosts[host].items);
    }
    free(console->hosts);
    timer_free(console->refresh);
    buffer_free(&console->out);
    free(console);
}
