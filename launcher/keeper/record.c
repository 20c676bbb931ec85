#include "launcher/keeper/record.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/os/logfile.h"
#include "launcher/os/peer.h"

enum {
    OUTPUT_CAP_BYTES = 16 << 20,
    OUTPUTS_KEPT = 50,
    EVENTS_LIMIT_BYTES = 256 << 20,
    STAMP_LENGTH = sizeof "20270102-030405.678901-" - 1,
};

struct record {
    int events;
    int listener;
    struct logfile output;
};

static char *jobs_folder(struct error *error)
{
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && *state)
        return xasprintf("%s/ddlaunch/jobs", state);
    if (home && *home)
        return xasprintf("%s/.local/state/ddlaunch/jobs", home);
    error_write(error, "neither HOME nor XDG_STATE_HOME is set");
    return NULL;
}

/* Abstract, since a path may be too long for a socket, or on a disk that cannot hold one. */
static struct sockaddr_un socket_name(const char *folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "ddlaunch-%u-%s", geteuid(),
             strrchr(folder, '/') + 1);
    return address;
}

int record_connect(const char *folder)
{
    struct sockaddr_un address = socket_name(folder);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
                    !peer_is_own_user(fd, NULL)))
        file_close(&fd);
    return fd;
}

int record_find(const char *name, struct strv *folders, struct error *error)
{
    char *jobs = jobs_folder(error);
    if (!jobs)
        return -1;
    DIR *listing = opendir(jobs);
    int result = listing || errno == ENOENT ? 0 : error_errno(error, "cannot read %s", jobs);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (strlen(entry->d_name) > STAMP_LENGTH &&
            (!name || strcmp(entry->d_name + STAMP_LENGTH, name) == 0))
            strv_take(folders, xasprintf("%s/%s", jobs, entry->d_name));
    if (listing)
        closedir(listing);
    strv_sort(folders);
    free(jobs);
    return result;
}

json_t *record_read(const char *folder, struct error *error)
{
    struct buffer text = {0};
    struct strv lines = {0};
    char *path = xasprintf("%s/events.jsonl", folder);
    json_t *events = file_read(path, EVENTS_LIMIT_BYTES, &text, error) < 0 ? NULL : json_array();
    strv_split(&lines, buffer_text(&text), "\n");
    /* A line that a crash cut short is no JSON, and is left out. */
    for (size_t i = 0; events && i < lines.count; i++)
        json_array_append_new(events, json_loads(lines.items[i], 0, NULL));
    if (json_integer_value(json_object_get(json_array_get(events, 0), "format")) > RECORD_FORMAT) {
        error_write(error, "%s was written by a newer ddlaunch", path);
        json_decref(events);
        events = NULL;
    }
    strv_free(&lines);
    buffer_free(&text);
    free(path);
    return events;
}

/* One job passes the limit with each launch, so a few are enough to look at. */
static void prune_outputs(void)
{
    struct strv folders = {0};
    struct error unused;
    record_find(NULL, &folders, &unused);
    for (size_t age = OUTPUTS_KEPT + 1; age <= folders.count && age <= OUTPUTS_KEPT + 4; age++) {
        const char *folder = folders.items[folders.count - age];
        int keeper = record_connect(folder);
        for (int part = 0; part < 2 && keeper < 0; part++) {
            char *path = xasprintf("%s/output.log%s", folder, part ? ".1" : "");
            unlink(path);
            free(path);
        }
        file_close(&keeper);
    }
    strv_free(&folders);
}

static char *make_folder(const char *name, struct error *error)
{
    char *jobs = jobs_folder(error), stamp[STAMP_LENGTH];
    if (!jobs)
        return NULL;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", gmtime(&now.tv_sec));
    char *folder = xasprintf("%s/%s.%06ld-%s", jobs, stamp, now.tv_nsec / 1000, name);
    free(jobs);
    if (file_make_directories(folder, 0700, error) == 0)
        return folder;
    free(folder);
    return NULL;
}

struct record *record_create(const char *name, struct error *error)
{
    char *folder = make_folder(name, error);
    struct record *record = folder ? record_open(folder, error) : NULL;
    free(folder);
    return record;
}

struct record *record_open(const char *folder, struct error *error)
{
    char *path = xasprintf("%s/events.jsonl", folder);
    struct sockaddr_un address = socket_name(folder);
    struct record *record = xcalloc(1, sizeof *record);
    record->events = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    record->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool has_failed = record->events < 0 || record->listener < 0 ||
                      bind(record->listener, (struct sockaddr *)&address, sizeof address) < 0 ||
                      listen(record->listener, 16) < 0;
    if (has_failed)
        error_write_errno(error, "cannot keep the job's record in %s", folder);
    logfile_open(&record->output, xasprintf("%s/output.log", folder), OUTPUT_CAP_BYTES);
    free(path);
    if (!has_failed)
        return record;
    record_destroy(record);
    return NULL;
}

void record_destroy(struct record *record)
{
    if (!record)
        return;
    file_close(&record->events);
    file_close(&record->listener);
    logfile_close(&record->output);
    free(record);
    prune_outputs();
}

void record_event(struct record *record, const char *event, json_t *fields)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    json_t *line = json_pack("{sf ss}", "time", (double)now.tv_sec + (double)now.tv_nsec * 1e-9,
                             "event", event);
    json_object_update(line, fields);
    char *json = record ? json_dumps(line, JSON_REAL_PRECISION(13)) : NULL;
    if (json)
        dprintf(record->events, "%s\n", json);
    free(json);
    json_decref(line);
    json_decref(fields);
}

void record_output(struct record *record, const void *bytes, size_t length)
{
    if (record)
        logfile_append(&record->output, bytes, length);
}

void record_stop_listening(struct record *record)
{
    if (record)
        file_close(&record->listener);
}

int record_listener(const struct record *record)
{
    return record ? record->listener : -1;
}
