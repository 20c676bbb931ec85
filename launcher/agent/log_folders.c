#include "launcher/agent/log_folders.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/core/streams.h"
#include "launcher/os/lines.h"

enum { ERROR_LIMIT_BYTES = 1 << 20 };

struct log_filter {
    const struct strv *wanted;
    struct lines lines;
    int fd;
};

bool log_folders_are_users(const struct job *job)
{
    return *job->log_dir || *job->redirects || *job->tee || *job->shown_ranks;
}

/* The job's own TMPDIR may mean a folder in its image, or on other nodes. */
static const char *choose_temporary(const struct strv *env)
{
    const char *mounted = getenv(LOG_PARENT_VARIABLE);
    if (mounted) /* any other folder would go with the container */
        return mounted;
    const char *choices[] = {strv_getenv(env, "TMPDIR"), getenv("TMPDIR")};
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i] && access(choices[i], W_OK) == 0)
            return choices[i];
    return "/tmp";
}

int log_folders_make_root(const struct job *job, const struct strv *env, char **root,
                          struct error *error)
{
    *root = NULL;
    if (strcmp(job->log_dir, "/dev/null") == 0)
        return 0;
    const char *parent = *job->log_dir ? job->log_dir : choose_temporary(env);
    if (*job->log_dir && file_make_directories(parent, 0777, error) < 0)
        return -1;
    char *path = xasprintf("%s/%s%s_XXXXXX", parent, *job->log_dir ? "" : "ddlaunch_", job->run_id);
    for (char *slash = path + strlen(parent) + 1; (slash = strchr(slash, '/'));)
        *slash = '_';
    if (mkdtemp(path))
        *root = realpath(path, NULL);
    free(path);
    return *root
               ? 0
               : error_errno(error, "cannot make a folder for logs in %s (see --log-dir)", parent);
}

char *log_folders_make_rank(const char *root, int attempt, int local_rank)
{
    if (!root)
        return NULL;
    struct error unused; /* opening the files fails too, and is reported */
    char *folder = xasprintf("%s/attempt_%d/%d", root, attempt, local_rank);
    file_make_directories(folder, 0700, &unused);
    return folder;
}

void log_folders_pass_on_error(const char *rank_folder, const char *path)
{
    if (!rank_folder || !path || !*path)
        return;
    char *source = xasprintf("%s/error.json", rank_folder);
    struct buffer record = {0};
    struct error unused;
    int fd = file_read(source, ERROR_LIMIT_BYTES, &record, &unused) == 0
                 ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_CLOEXEC, 0666)
                 : -1;
    if (fd >= 0)
        file_write_all(fd, record.data, record.length);
    file_close(&fd);
    buffer_free(&record);
    free(source);
}

struct log_filter *log_filter_create(const struct job *job, const char *rank_folder, int rank,
                                     int local_rank, int stream)
{
    const struct strv *wanted = stream == 1 ? &job->stdout_filters : &job->stderr_filters;
    if (!wanted->count || !rank_folder || !streams_is_teed(job, local_rank, stream) ||
        !streams_is_shown(job, local_rank, stream))
        return NULL;
    struct log_filter *filter = xcalloc(1, sizeof *filter);
    char *path = xasprintf("%s/../filtered_%s.log", rank_folder, stream == 1 ? "stdout" : "stderr");
    char *label = streams_tee_prefix(job, job->host, rank, local_rank);
    filter->wanted = wanted;
    filter->fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    lines_init(&filter->lines, label, LINES_VERBATIM);
    free(label);
    free(path);
    return filter;
}

static void keep_matches(const struct log_filter *filter, struct buffer *text)
{
    for (size_t at = 0; at < text->length;) {
        const char *line = text->data + at;
        size_t length = (size_t)((const char *)rawmemchr(line, '\n') + 1 - line);
        size_t label = filter->lines.label_length;
        bool matches = false;
        for (size_t i = 0; i < filter->wanted->count && !matches; i++)
            matches = memmem(line + label, length - label, filter->wanted->items[i],
                             strlen(filter->wanted->items[i])) != NULL;
        if (matches)
            file_write_all(filter->fd, line, length);
        at += length;
    }
    buffer_free(text);
}

void log_filter_feed(struct log_filter *filter, const void *bytes, size_t length)
{
    struct buffer text = {0};
    if (!filter)
        return;
    lines_feed(&filter->lines, bytes, length, &text);
    keep_matches(filter, &text);
}

void log_filter_destroy(struct log_filter *filter)
{
    struct buffer text = {0};
    if (!filter)
        return;
    lines_flush(&filter->lines, &text);
    keep_matches(filter, &text);
    lines_free(&filter->lines);
    file_close(&filter->fd);
    free(filter);
}
