/* --pull. The job's agents may be long gone, so each host that ran ranks gets a new one. They log
 * in together and then take turns, since the first to supply a file is the one that counts. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/keeper/state.h"
#include "launcher/keeper/transfer.h"
#include "launcher/sync/pull.h"
#include "rendezvous/timer.h"

enum { TRIES = 3 };

struct source {
    struct results *results;
    const struct site *site;
    struct agent_start *ssh;
    int to_agent, from_agent;
    int tries;
    bool is_done;
};

struct results {
    struct keeper *keeper;
    struct source *sources;
    size_t count, turn;
    struct transfer *transfer;
    int taken_fd; /* the list of files supplied so far, which each transfer adds to */
    bool has_failed, was_stopped;
};

static void hang_up(struct source *source)
{
    if (source->ssh)
        agent_start_cancel(source->ssh);
    source->ssh = NULL;
    file_close(&source->to_agent);
    file_close(&source->from_agent);
}

/* A host that the job went on without does not spoil its success. */
static void give_up(struct source *source, const char *why)
{
    struct keeper *keeper = source->results->keeper;
    char *text = xasprintf("--pull: %s", why);
    notices_say_of(keeper->notices, source->site->host->name, text);
    free(text);
    source->results->has_failed |= source->site->attempt + 1 >= keeper->succession.attempts;
    source->is_done = true;
}

static void load_taken(int fd, struct entries *taken)
{
    struct buffer bytes = {0};
    transfer_read_back(fd, &bytes);
    entries_decode(bytes.data, bytes.length, taken);
    buffer_free(&bytes);
}

static int pull_body(void *context, struct stream *stream, struct buffer *report,
                     struct error *error)
{
    const struct source *source = context;
    struct entries taken = {0};
    struct buffer bytes = {0};
    load_taken(TRANSFER_DATA_FD, &taken);
    int result =
        pull_receive(stream, &source->results->keeper->launch->pulled_paths, &taken, report, error);
    if (taken.count > ENTRY_LIMIT)
        return error_set(error, "the nodes hold more than %d files between them", ENTRY_LIMIT);
    entries_encode(&taken, &bytes);
    if (pwrite(TRANSFER_DATA_FD, bytes.data, bytes.length, 0) != (ssize_t)bytes.length)
        return error_errno(error, "cannot note what was pulled");
    return result;
}

static void log_in(struct source *source);
static void take_turns(struct results *results);

static void pulled_cb(void *context, const char *report, const char *failure)
{
    struct source *source = context;
    struct results *results = source->results;
    struct strv lines = {0};
    results->transfer = NULL;
    hang_up(source);
    strv_split(&lines, report, "\n");
    for (size_t i = 0; i < lines.count; i++)
        notices_say_of(results->keeper->notices, source->site->host->name, lines.items[i]);
    strv_free(&lines);
    if (failure && strstr(failure, STREAM_LOST) && source->tries < TRIES)
        log_in(source);
    else if (failure)
        give_up(source, failure);
    else
        source->is_done = true;
    take_turns(results);
}

static void take_turns(struct results *results)
{
    for (; results->turn < results->count && !results->transfer; results->turn++) {
        struct source *source = &results->sources[results->turn];
        if (source->is_done)
            continue;
        if (source->to_agent < 0)
            return;
        struct error error;
        struct transfer_request request = {
            source->to_agent,  source->from_agent, CHANNEL_PULL, site_workdir(source->site),
            results->taken_fd, pull_body,          pulled_cb,    source};
        if ((results->transfer =
                 transfer_start(results->keeper->setting.children, &request, &error)))
            return;
        give_up(source, error.text);
    }
    if (results->turn == results->count)
        timer_once(results->keeper->check, 0);
}

static void ready_cb(void *context, int to_agent, int from_agent)
{
    struct source *source = context;
    source->to_agent = to_agent;
    source->from_agent = from_agent;
    take_turns(source->results);
}

/* Once there is a channel, its transfer finds out for itself. */
static void ended_cb(void *context, int exit_code, const char *why)
{
    (void)exit_code;
    struct source *source = context;
    source->ssh = NULL;
    if (source->to_agent < 0)
        give_up(source, why);
    take_turns(source->results);
}

static void log_in(struct source *source)
{
    static const struct agent_start_handlers handlers = {.ready = ready_cb, .ended = ended_cb};
    source->tries++;
    source->ssh = agent_start_ssh(source->results->keeper->setting.starter, source->site->host,
                                  &handlers, source);
}

/* The last attempt first, and in it the lowest rank. */
static int compare_sources(const void *a, const void *b)
{
    const struct site *first = ((const struct source *)a)->site;
    const struct site *second = ((const struct source *)b)->site;
    return first->attempt != second->attempt ? second->attempt - first->attempt
                                             : first->first_rank - second->first_rank;
}

void results_start(struct keeper *keeper)
{
    if (!keeper->launch->pulled_paths.count || !keeper->succession.attempts)
        return;
    struct results *results = keeper->results = xcalloc(1, sizeof *results);
    *results = (struct results){.keeper = keeper,
                                .sources = xcalloc(keeper->count, sizeof *results->sources),
                                .taken_fd = memfd_create("pulled", MFD_CLOEXEC),
                                .was_stopped = keeper->stop.text != NULL};
    for (const struct site *site = keeper->sites; site < keeper->sites + keeper->count; site++)
        if (site->world_size)
            results->sources[results->count++] =
                (struct source){.results = results, .site = site, .to_agent = -1, .from_agent = -1};
    qsort(results->sources, results->count, sizeof *results->sources, compare_sources);
    for (size_t i = 0; i < results->count && !keeper->forced_ms; i++)
        log_in(&results->sources[i]);
}

static void report_missing(struct results *results)
{
    const struct strv *paths = &results->keeper->launch->pulled_paths;
    struct entries taken = {0};
    load_taken(results->taken_fd, &taken);
    for (size_t i = 0; i < paths->count; i++) {
        if (pull_has_found(&taken, paths->items[i]))
            continue;
        notices_say(results->keeper->notices, "--pull: no node supplied a file at %s",
                    paths->items[i]);
        results->has_failed = true;
    }
    entries_free(&taken);
}

bool results_check(struct keeper *keeper)
{
    struct results *results = keeper->results;
    if (!results)
        return true;
    bool is_cut_short = results->turn < results->count;
    if (is_cut_short && !keeper->forced_ms && (results->was_stopped || !keeper->stop.text))
        return false;
    if (is_cut_short)
        notices_say(keeper->notices, "--pull was interrupted; the files are still on the nodes");
    else
        report_missing(results);
    if ((is_cut_short || results->has_failed) && keeper->verdict && keeper->exit_code == 0) {
        free(keeper->verdict);
        keeper->verdict = xstrdup("the job succeeded, but --pull did not bring everything");
        keeper->exit_code = EXIT_OWN_FAILURE;
    }
    transfer_abandon(results->transfer);
    for (size_t i = 0; i < results->count; i++)
        hang_up(&results->sources[i]);
    file_close(&results->taken_fd);
    free(results->sources);
    free(results);
    keeper->results = NULL;
    return true;
}
