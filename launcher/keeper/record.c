#include "launcher/keeper/record.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/keeper/abridge.h"
#include "launcher/os/logfile.h"
#include "launcher/os/peer.h"

enum {
    OUTPUT_CAP_BYTES = 16 << 20,
    OUTPUTS_KEPT = 50,
    EVENTS_CAP_BYTES = 32 << 20,
    READ_WHOLE_BYTES = 256 << 20,
    STAMP_LENGTH = sizeof "20270102-030405.678901-" - 1,
};

struct record {
    char *events_path;
    int events;
    off_t events_cap_bytes;
    bool is_mid_line; /* after a crash or a full disk */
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
    return peer_address("ddlaunch-%u-%s", geteuid(), strrchr(folder, '/') + 1);
}

int record_connect(const char *folder)
{
    struct sockaddr_un address = socket_name(folder);
    return peer_connect(&address);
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
    char *path = xasprintf("%s/events.jsonl", folder);
    struct stat status;
    int result = stat(path, &status) == 0 && status.st_size > READ_WHOLE_BYTES
                     ? abridge_events(path, &text, error)
                     : file_read(path, 2 * (size_t)READ_WHOLE_BYTES, &text, error);
    json_t *events = result < 0 ? NULL : json_array();
    /* A line that a crash cut short is no JSON, and is left out. */
    for (size_t at = 0, length; events && at < text.length; at += length + 1) {
        length = strcspn(text.data + at, "\n");
        json_array_append_new(events, json_loadb(text.data + at, length, 0, NULL));
    }
    if (json_integer_value(json_object_get(json_array_get(events, 0), "format")) > RECORD_FORMAT) {
        error_write(error, "%s was written by a newer ddlaunch", path);
        json_decref(events);
        events = NULL;
    }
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

/* What cannot be made shorter is not tried again until it has doubled. */
static void open_events(struct record *record)
{
    file_close(&record->events);
    record->events = open(record->events_path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (record->events < 0)
        return;
    off_t size = lseek(record->events, 0, SEEK_END);
    char last;
    record->is_mid_line =
        size > 0 && pread(record->events, &last, 1, size - 1) == 1 && last != '\n';
    record->events_cap_bytes = MAX(EVENTS_CAP_BYTES, 2 * size);
}

static void shorten_events(struct record *record)
{
    struct buffer text = {0};
    struct error unused;
    if (abridge_events(record->events_path, &text, &unused) == 0)
        file_write_atomic(record->events_path, text.data, text.length, 0600, &unused);
    buffer_free(&text);
    open_events(record);
}

static void append_event(struct record *record, const char *json)
{
    char *line = xasprintf("%s%s\n", record->is_mid_line ? "\n" : "", json);
    record->is_mid_line = false;
    if (file_write_all(record->events, line, strlen(line)) < 0)
        open_events(record);
    else if (lseek(record->events, 0, SEEK_CUR) > record->events_cap_bytes)
        shorten_events(record);
    free(line);
}

struct record *record_open(const char *folder, struct error *error)
{
    struct sockaddr_un address = socket_name(folder);
    struct record *record = xcalloc(1, sizeof *record);
    *record = (struct record){.events_path = xasprintf("%s/events.jsonl", folder), .events = -1};
    open_events(record);
    record->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool has_failed = record->events < 0 || record->listener < 0 ||
                      bind(record->listener, (struct sockaddr *)&address, sizeof address) < 0 ||
                      listen(record->listener, 16) < 0;
    if (has_failed)
        error_write_errno(error, "cannot keep the job's record in %s", folder);
    logfile_open(&record->output, xasprintf("%s/output.log", folder), OUTPUT_CAP_BYTES);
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
    free(record->events_path);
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
        append_event(record, json);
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
