#include "launcher/cli/status.h"

#include <string.h>
#include <time.h>

#include "base/file.h"
#include "launcher/keeper/record.h"

enum { JOBS_LISTED = 20 };

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static int number_of(const json_t *object, const char *key)
{
    return (int)json_integer_value(json_object_get(object, key));
}

static void copy_field(json_t *to, const char *name, const json_t *from, const char *key)
{
    json_object_set(to, name, json_object_get(from, key));
}

static void add_ranks(json_t *job, const json_t *event)
{
    int attempts = number_of(event, "attempt") + 1;
    json_t *nodes = json_object_get(job, "nodes");
    if (attempts > number_of(job, "attempts")) {
        json_object_set_new(job, "attempts", json_integer(attempts));
        json_array_clear(nodes);
    }
    if (attempts != number_of(job, "attempts"))
        return;
    size_t at = json_array_size(nodes);
    while (at > 0 &&
           number_of(json_array_get(nodes, at - 1), "first_rank") > number_of(event, "first_rank"))
        at--;
    json_array_insert_new(nodes, at,
                          json_pack("{ss si si}", "host", text_of(event, "host"), "first_rank",
                                    number_of(event, "first_rank"), "count",
                                    number_of(event, "count")));
}

static void apply_event(json_t *job, const json_t *event)
{
    static const char *const facts[] = {"name", "machine", "command", "workdir"};
    const char *kind = text_of(event, "event");
    if (strcmp(kind, "start") == 0) {
        for (size_t i = 0; i < COUNT_OF(facts); i++)
            copy_field(job, facts[i], event, facts[i]);
        copy_field(job, "started", event, "time");
    } else if (strcmp(kind, "ranks") == 0) {
        add_ranks(job, event);
    } else if (strcmp(kind, "end") == 0) {
        copy_field(job, "ended", event, "time");
        copy_field(job, "status", event, "status");
        copy_field(job, "verdict", event, "text");
    }
}

json_t *status_read(const char *folder, struct error *error)
{
    int keeper = record_connect(folder); /* first, or a job that ends meanwhile would seem lost */
    bool has_keeper = keeper >= 0;
    file_close(&keeper);
    json_t *events = record_read(folder, error);
    if (!events)
        return NULL;
    json_t *job = json_pack("{si s[]}", "attempts", 0, "nodes");
    for (size_t i = 0; i < json_array_size(events); i++)
        apply_event(job, json_array_get(events, i));
    json_decref(events);
    const char *state = !json_object_get(job, "ended") ? (has_keeper ? "running" : "unwatched")
                        : number_of(job, "status")     ? "failed"
                                                       : "finished";
    if (text_starts_with(text_of(job, "verdict"), "stopped"))
        state = "stopped";
    json_object_set_new(job, "state", json_string(state));
    return job;
}

void status_print_state(FILE *out, const json_t *job)
{
    const char *verdict = text_of(job, "verdict"), *last_line = strrchr(verdict, '\n');
    fprintf(out, "job %s: %s", text_of(job, "name"), text_of(job, "state"));
    if (number_of(job, "status"))
        fprintf(out, ", with status %d (%s)", number_of(job, "status"),
                last_line ? last_line + 1 : verdict);
    if (strcmp(text_of(job, "state"), "unwatched") == 0)
        fprintf(out, ". No end is recorded, and its ddlaunch, started on %s, is not running here.",
                text_of(job, "machine"));
    fputc('\n', out);
}

static void print_json(json_t *value)
{
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(13));
    putchar('\n');
}

int status_print_job(const char *folder, bool as_json, struct error *error)
{
    json_t *job = status_read(folder, error);
    if (!job)
        return -1;
    const json_t *nodes = json_object_get(job, "nodes");
    if (as_json) {
        print_json(job);
    } else {
        status_print_state(stdout, job);
        printf("command: %s\nattempts: %d\n", text_of(job, "command"), number_of(job, "attempts"));
        for (size_t i = 0; i < json_array_size(nodes); i++) {
            const json_t *node = json_array_get(nodes, i);
            int first = number_of(node, "first_rank");
            printf("%s: ranks %d-%d\n", text_of(node, "host"), first,
                   first + number_of(node, "count") - 1);
        }
    }
    json_decref(job);
    return 0;
}

static void print_row(const json_t *job)
{
    time_t started = (time_t)json_number_value(json_object_get(job, "started"));
    char when[32];
    strftime(when, sizeof when, "%Y-%m-%d %H:%M", localtime(&started));
    printf("%-24s %-9s %-16s %.27s\n", text_of(job, "name"), text_of(job, "state"), when,
           text_of(job, "command"));
}

int status_print_list(const struct strv *folders, bool as_json)
{
    json_t *jobs = json_array();
    for (size_t i = 0; i < folders->count; i++) {
        struct error unused;
        int keeper = record_connect(folders->items[i]);
        if (keeper >= 0 || i + JOBS_LISTED >= folders->count)
            json_array_append_new(jobs, status_read(folders->items[i], &unused));
        file_close(&keeper);
    }
    if (as_json)
        print_json(jobs);
    else
        printf("%-24s %-9s %-16s %s\n", "JOB", "STATE", "STARTED", "COMMAND");
    for (size_t i = 0; i < json_array_size(jobs) && !as_json; i++)
        print_row(json_array_get(jobs, i));
    json_decref(jobs);
    return 0;
}
