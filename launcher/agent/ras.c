#include "launcher/agent/ras.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/node/interfaces.h"
#include "rendezvous/timer.h"

/* The limit keeps the parsing short enough for the agent's pings. */
enum { DEADLINE_MS = 15000, CHUNK_BYTES = 65536, ANSWER_LIMIT_BYTES = 4 << 20 };

struct ras_query {
    int fd;
    const struct node_info *node;
    struct event *writable, *readable;
    struct timer *deadline;
    struct buffer answer;
    bool asked_status;
    ras_cb *callback;
    void *context;
};

static int64_t count_collectives(json_t *rank)
{
    const char *kind;
    json_t *count;
    int64_t sum = 0;
    json_object_foreach (json_object_get(rank, "collective_counts"), kind, count)
        sum += json_integer_value(count) & UINT32_MAX;
    return sum;
}

static struct ras_process *entry_for(struct buffer *found, int pid)
{
    struct ras_process *entries = (void *)found->data;
    for (size_t i = 0; i < found->length / sizeof *entries; i++)
        if (entries[i].pid == pid)
            return &entries[i];
    buffer_add(found, &(struct ras_process){.pid = pid}, sizeof *entries);
    return (struct ras_process *)(void *)(found->data + found->length) - 1;
}

static void read_communicator(const struct node_info *node, json_t *communicator,
                              struct buffer *found)
{
    json_t *ranks = json_object_get(communicator, "ranks"), *rank;
    bool lacks_ranks = json_array_size(json_object_get(communicator, "missing_ranks"));
    int64_t fewest = INT64_MAX;
    size_t at;
    json_array_foreach (ranks, at, rank)
        fewest = MIN(fewest, count_collectives(rank));
    json_array_foreach (ranks, at, rank) {
        const char *host = json_string_value(json_object_get(rank, "host"));
        struct address address;
        if (!host || !address_parse(host, &address) || !interfaces_have(node, address))
            continue;
        struct ras_process *process =
            entry_for(found, (int)json_integer_value(json_object_get(rank, "pid")));
        process->collectives += count_collectives(rank);
        process->is_ahead |= lacks_ranks || count_collectives(rank) > fewest;
    }
}

void ras_parse(const char *text, const struct node_info *node, struct buffer *found)
{
    const char *start = strchr(text, '{');
    json_t *answer = start ? json_loads(start, JSON_DISABLE_EOF_CHECK, NULL) : NULL, *communicator;
    size_t at;
    json_array_foreach (json_object_get(answer, "communicators"), at, communicator)
        read_communicator(node, communicator, found);
    json_decref(answer);
}

static void finish_cb(void *context)
{
    struct ras_query *query = context;
    struct buffer found = {0};
    ras_parse(buffer_text(&query->answer), query->node, &found);
    query->callback(query->context, (void *)found.data,
                    (int)(found.length / sizeof(struct ras_process)));
    buffer_free(&found);
    ras_cancel(query);
}

static bool say(const struct ras_query *query, const char *line)
{
    return send(query->fd, line, strlen(line), 0) == (ssize_t)strlen(line);
}

static void writable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ras_query *query = context;
    if (say(query, "SET FORMAT json\n"))
        event_add(query->readable, NULL);
    else
        finish_cb(query);
}

/* An NCCL that has no JSON refuses the first command, and is asked no more. */
static void readable_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct ras_query *query = context;
    ssize_t got = read(fd, buffer_reserve(&query->answer, CHUNK_BYTES), CHUNK_BYTES);
    bool goes_on = got > 0 || (got < 0 && errno == EAGAIN);
    buffer_grew(&query->answer, (size_t)MAX(got, 0));
    if (goes_on && !query->asked_status && strchr(buffer_text(&query->answer), '\n')) {
        query->asked_status = true;
        goes_on = text_starts_with(query->answer.data, "OK") && say(query, "STATUS\n");
    }
    if (!goes_on || query->answer.length > ANSWER_LIMIT_BYTES)
        finish_cb(query);
}

struct ras_query *ras_ask(struct event_base *base, int port, const struct node_info *node,
                          ras_cb *callback, void *context)
{
    int fd = socket_connect(ADDRESS_LOOPBACK, port);
    if (fd < 0)
        return NULL;
    struct ras_query *query = xcalloc(1, sizeof *query);
    *query = (struct ras_query){
        .fd = fd,
        .node = node,
        .writable = event_new(base, fd, EV_WRITE, writable_cb, query),
        .readable = event_new(base, fd, EV_READ | EV_PERSIST, readable_cb, query),
        .deadline = timer_new(base, finish_cb, query),
        .callback = callback,
        .context = context,
    };
    event_add(query->writable, NULL);
    timer_once(query->deadline, DEADLINE_MS);
    return query;
}

void ras_cancel(struct ras_query *query)
{
    if (!query)
        return;
    event_free(query->writable);
    event_free(query->readable);
    timer_free(query->deadline);
    file_close(&query->fd);
    buffer_free(&query->answer);
    free(query);
}
