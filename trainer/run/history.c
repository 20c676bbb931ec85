#include "trainer/run/history.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/strv.h"
#include "trainer/run/output.h"
#include "trainer/run/tensorboard.h"

#define METRICS_PATH "%s/metrics.jsonl"
#define EVENTS_FOLDER "%s/tensorboard"
#define EVENTS_PREFIX "events.out.tfevents."
#define EVENTS_PATTERN EVENTS_PREFIX "*.ddtrain*"

static double wall_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void move_to(struct history *history, int64_t step)
{
    if (step >= history->capacity) {
        history->capacity = 2 * step + 1;
        history->records =
            xreallocarray(history->records, history->capacity, sizeof *history->records);
    }
    history->step = step;
}

void history_start(struct history *history)
{
    *history = (struct history){.step = -1, .written = -1};
    history_add(history, (struct record){.eval_loss = NAN});
}

void history_free(struct history *history)
{
    free(history->records);
    free(history->events_path);
}

void history_add(struct history *history, struct record record)
{
    move_to(history, history->step + 1);
    record.time = wall_seconds();
    history->records[history->step] = record;
}

void history_restore(struct history *history, const void *records, int64_t step)
{
    move_to(history, step);
    memcpy(history->records, records, (step + 1) * sizeof *history->records);
    history->written = -1;
}

/* json_real gives NULL for NaN, which leaves that key out. */
static void add_line(struct buffer *lines, const struct history *history, int64_t step)
{
    const struct record *record = &history->records[step];
    json_t *line =
        json_pack("{sI so* so* so* sI so* so* so*}", "step", (json_int_t)step, "loss",
                  json_real(record->loss), "grad_norm", json_real(record->grad_norm), "lr",
                  json_real(record->lr), "tokens", (json_int_t)record->tokens, "seconds",
                  json_real(record->seconds), "eval_loss", json_real(record->eval_loss),
                  "initial_eval_loss", json_real(step == 1 ? history->records[0].eval_loss : NAN));
    char *text = json_dumps(line, JSON_REAL_PRECISION(9));
    buffer_printf(lines, "%s\n", text);
    free(text);
    json_decref(line);
}

static void add_event(struct buffer *events, const struct record *record, int64_t step)
{
    const struct scalar scalars[] = {
        {"eval/loss", record->eval_loss},
        {"train/loss", record->loss},
        {"train/grad_norm", record->grad_norm},
        {"train/learning_rate", record->lr},
        {"train/tokens_per_second", step ? record->tokens / record->seconds : 0},
    };
    int first = isnan(record->eval_loss) ? 1 : 0, end = step ? COUNT_OF(scalars) : 1;
    if (first < end)
        tensorboard_add_scalars(events, record->time, step, scalars + first, end - first);
}

static int append(const char *path, const struct buffer *bytes, struct error *error)
{
    int fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    int result = fd < 0 || file_write_all(fd, bytes->data, bytes->length) < 0
                     ? error_errno(error, "cannot write %s", path)
                     : 0;
    file_close(&fd);
    return result;
}

static int replace(const char *path, const struct buffer *bytes, struct error *error)
{
    return file_write_atomic(path, buffer_text(bytes), bytes->length, 0666, error);
}

/* A running TensorBoard reads on from where it was, so new contents need a new name. */
static int rename_events(struct history *history, const char *out, struct error *error)
{
    char *folder = xasprintf(EVENTS_FOLDER, out);
    output_remove_matching(folder, EVENTS_PATTERN);
    free(history->events_path);
    history->events_path = xasprintf("%s/" EVENTS_PREFIX "%lld.ddtrain.%d", folder,
                                     (long long)wall_seconds(), (int)getpid());
    int result = file_make_directories(folder, 0777, error);
    free(folder);
    return result;
}

bool history_is_foreign(const char *out)
{
    char *path = xasprintf(METRICS_PATH, out), line[512];
    FILE *file = fopen(path, "re");
    free(path);
    if (!file)
        return false;
    bool foreign = fgets(line, sizeof line, file) &&
                   !(text_starts_with(line, "{\"step\": 1, ") && strstr(line, ", \"tokens\": "));
    fclose(file);
    return foreign;
}

static void add_unwritten(const struct history *history, struct buffer *lines,
                          struct buffer *events)
{
    if (history->written < 0)
        tensorboard_add_header(events, history->records[0].time);
    for (int64_t step = history->written + 1; step <= history->step; step++) {
        if (step > 0)
            add_line(lines, history, step);
        add_event(events, &history->records[step], step);
    }
}

static bool holds(const char *path, const struct buffer *bytes)
{
    return output_file_holds(path, fmemopen(bytes->data, bytes->length, "r"));
}

static int is_events_file(const struct dirent *entry)
{
    return fnmatch(EVENTS_PATTERN, entry->d_name, 0) == 0;
}

/* Its path, or NULL unless there is exactly one. */
static char *find_events(const char *out)
{
    char *folder = xasprintf(EVENTS_FOLDER, out);
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_events_file, NULL);
    char *path = count == 1 ? xasprintf("%s/%s", folder, entries[0]->d_name) : NULL;
    while (count > 0)
        free(entries[--count]);
    free(entries);
    free(folder);
    return path;
}

void history_adopt(struct history *history, const char *out)
{
    struct buffer lines = {0}, events = {0};
    add_unwritten(history, &lines, &events);
    char *path = xasprintf(METRICS_PATH, out);
    history->events_path = find_events(out);
    if (history->events_path && holds(path, &lines) && holds(history->events_path, &events))
        history->written = history->step;
    free(path);
    buffer_free(&lines);
    buffer_free(&events);
}

int history_write(struct history *history, const char *out, struct error *error)
{
    bool anew = history->written < 0;
    struct buffer lines = {0}, events = {0};
    add_unwritten(history, &lines, &events);
    char *path = xasprintf(METRICS_PATH, out);
    int (*put)(const char *, const struct buffer *, struct error *) = anew ? replace : append;
    bool done = put(path, &lines, error) == 0 &&
                (!anew || rename_events(history, out, error) == 0) &&
                put(history->events_path, &events, error) == 0;
    history->written = done ? history->step : -1;
    free(path);
    buffer_free(&lines);
    buffer_free(&events);
    return done ? 0 : -1;
}
