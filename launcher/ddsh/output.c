#include "launcher/ddsh/output.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launcher/ddsh/groups.h"
#include "launcher/ddsh/interrupt.h"
#include "launcher/os/lines.h"

enum { REPLAY_BYTES = 64 << 10 };

struct host_output {
    char *name; /* as in labels */
    struct lines streams[2];
    struct buffer held; /* its standard output, while grouping */
};

struct output {
    struct host_output *hosts;
    size_t count;
    bool labels;
    bool verbatim; /* one host and no labels: there is nothing to keep apart */
    bool grouping;
    struct groups groups;
    size_t held_bytes;
    struct buffer lines;
    int failure;
};

/* After a signal to end, only what the reader takes at once is written. */
static void write_bytes(struct output *output, int fd, const char *bytes, size_t length)
{
    while (length && !(fd == STDOUT_FILENO && output->failure)) {
        struct pollfd writable = {fd, POLLOUT, 0};
        bool ending = interrupt_signal();
        if (ending && poll(&writable, 1, 100) == 0)
            return;
        ssize_t count = write(fd, bytes, ending && length > PIPE_BUF ? PIPE_BUF : length);
        if (count >= 0) {
            bytes += count;
            length -= count;
        } else if (errno == EAGAIN) {
            poll(&writable, 1, -1);
        } else if (errno != EINTR) {
            output->failure = fd == STDOUT_FILENO ? errno : output->failure;
            return;
        }
    }
}

static void write_lines(struct output *output, int fd)
{
    write_bytes(output, fd, output->lines.data, output->lines.length);
    buffer_truncate(&output->lines, 0);
}

/* As in pdsh, labels leave out a domain that all the names with a domain share. */
static bool domains_differ(const struct targets *targets)
{
    const char *first = NULL;
    for (size_t i = 0; i < targets->count; i++) {
        const char *domain = strchr(targets->items[i].destination.host, '.');
        if (domain && first && strcmp(domain, first) != 0)
            return true;
        first = first ? first : domain;
    }
    return false;
}

struct output *output_create(const struct options *options)
{
    const struct targets *targets = &options->targets;
    struct output *output = xcalloc(1, sizeof *output);
    *output = (struct output){.hosts = xcalloc(targets->count, sizeof *output->hosts),
                              .count = targets->count,
                              .labels = options->labels,
                              .verbatim = !options->labels && targets->count == 1,
                              .grouping = options->group};
    bool keep_domains = options->keep_domains || domains_differ(targets);
    for (size_t i = 0; i < targets->count; i++) {
        const char *name = targets->items[i].destination.host;
        bool whole = keep_domains || isdigit((unsigned char)name[0]) || strchr(name, ':');
        output->hosts[i].name = xstrndup(name, strcspn(name, whole ? "" : "."));
    }
    return output;
}

void output_begin_host(struct output *output, size_t index)
{
    struct host_output *host = &output->hosts[index];
    char *label = xasprintf("%s: ", host->name);
    for (int i = 0; i < 2; i++)
        lines_init(&host->streams[i], output->labels ? label : "", LINES_VERBATIM);
    free(label);
}

static void print_cb(void *context, const struct buffer *bytes)
{
    write_bytes(context, STDOUT_FILENO, bytes->data, bytes->length);
}

void output_finish(struct output *output)
{
    groups_print(&output->groups, print_cb, output);
    groups_free(&output->groups);
}

static void print_lines(struct output *output, struct host_output *host, bool is_error,
                        const char *bytes, size_t length)
{
    lines_feed(&host->streams[is_error], bytes, length, &output->lines);
    write_lines(output, is_error ? STDERR_FILENO : STDOUT_FILENO);
}

static void stop_grouping(struct output *output, size_t culprit)
{
    output_note(output, culprit, "over %d MiB of output in all: the rest is not grouped",
                OUTPUT_GROUP_LIMIT_BYTES >> 20);
    output_finish(output);
    output->grouping = output->verbatim = false;
    for (size_t i = 0; i < output->count; i++) {
        struct buffer *held = &output->hosts[i].held;
        for (size_t at = 0; at < held->length; at += REPLAY_BYTES)
            print_lines(output, &output->hosts[i], false, held->data + at,
                        held->length - at < REPLAY_BYTES ? held->length - at : REPLAY_BYTES);
        buffer_free(held);
    }
}

void output_add(struct output *output, size_t index, bool is_error, const char *bytes,
                size_t length)
{
    struct host_output *host = &output->hosts[index];
    if (output->grouping && !is_error) {
        buffer_add(&host->held, bytes, length);
        if ((output->held_bytes += length) > OUTPUT_GROUP_LIMIT_BYTES)
            stop_grouping(output, index);
    } else if (output->verbatim && !is_error) {
        write_bytes(output, STDOUT_FILENO, bytes, length);
    } else {
        print_lines(output, host, is_error, bytes, length);
    }
}

void output_end_host(struct output *output, size_t index)
{
    struct host_output *host = &output->hosts[index];
    for (int is_error = 0; is_error < 2; is_error++) {
        lines_flush(&host->streams[is_error], &output->lines);
        write_lines(output, is_error ? STDERR_FILENO : STDOUT_FILENO);
        lines_free(&host->streams[is_error]);
    }
    if (!output->grouping)
        return;
    if (host->held.length && host->held.data[host->held.length - 1] != '\n') {
        buffer_add_u8(&host->held, '\n');
        output->held_bytes++;
    }
    output->held_bytes -= groups_add(&output->groups, host->name, index, &host->held);
}

void output_note(struct output *output, size_t index, const char *format, ...)
{
    buffer_printf(&output->lines, "%s: %s: ", program_invocation_short_name,
                  output->hosts[index].name);
    va_list args;
    va_start(args, format);
    buffer_vprintf(&output->lines, format, args);
    va_end(args);
    buffer_add_u8(&output->lines, '\n');
    write_lines(output, STDERR_FILENO);
}

int output_failure(const struct output *output)
{
    return output->failure;
}

void output_destroy(struct output *output)
{
    for (size_t i = 0; i < output->count; i++)
        free(output->hosts[i].name);
    free(output->hosts);
    buffer_free(&output->lines);
    free(output);
}
