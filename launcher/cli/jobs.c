#include "launcher/cli/jobs.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/cli/adopt.h"
#include "launcher/cli/flags.h"
#include "launcher/cli/status.h"
#include "launcher/cli/status_view.h"
#include "launcher/cli/viewer.h"
#include "launcher/core/job.h"
#include "launcher/keeper/record.h"

enum { OUTPUT_LIMIT_BYTES = 64 << 20, ATTACH_LINES = 20 };

enum form { FORM_TEXT, FORM_JSON, FORM_LIVE };

bool jobs_is_command(const char *word)
{
    return strcmp(word, "status") == 0 || strcmp(word, "attach") == 0 ||
           strcmp(word, "logs") == 0 || strcmp(word, "stop") == 0;
}

bool jobs_is_running(const char *name)
{
    struct strv folders = {0};
    struct error unused;
    record_find(name, &folders, &unused);
    int keeper = folders.count ? record_connect(folders.items[folders.count - 1]) : -1;
    bool is_running =
        keeper >= 0 || (folders.count && adopt_may_run_on(folders.items[folders.count - 1]));
    file_close(&keeper);
    strv_free(&folders);
    return is_running;
}

static int read_output(const char *folder, struct buffer *text, struct error *error)
{
    char *path = xasprintf("%s/output.log.1", folder);
    if (file_read(path, OUTPUT_LIMIT_BYTES, text, error) == 0)
        fputs("ddlaunch: only the newest output is kept; earlier lines may be missing\n", stderr);
    path[strlen(path) - strlen(".1")] = '\0';
    int result = file_read(path, OUTPUT_LIMIT_BYTES, text, error);
    free(path);
    return result < 0 ? error_prefix(error, "the output is kept for the newest jobs only") : 0;
}

static int print_output(const char *folder, int line_limit, struct error *error)
{
    struct buffer text = {0};
    int result = read_output(folder, &text, error);
    size_t start = line_limit ? text.length : 0;
    for (int lines = 0; start > 0 && lines <= line_limit; start--)
        if (text.data[start - 1] == '\n' && ++lines > line_limit)
            break;
    file_write_all(STDOUT_FILENO, buffer_text(&text) + start, text.length - start);
    buffer_free(&text);
    return result;
}

/* Returns the exit status, or -1. */
static int follow(const char *folder, char **argv, bool stops, struct error *error)
{
    int keeper = record_connect(folder);
    if (!stops)
        print_output(folder, ATTACH_LINES, error);
    enum viewer_role role = stops ? VIEWER_STOPPER : VIEWER_GUEST;
    if (keeper >= 0)
        viewer_run(keeper, role);
    else if (adopt_job(folder, argv, role, error) < 0)
        return -1;
    file_close(&keeper);
    json_t *job = status_read(folder, false, error);
    if (!job)
        return -1;
    const json_t *status = json_object_get(job, "status");
    int result = !status ? EXIT_OWN_FAILURE : stops ? 0 : (int)json_integer_value(status);
    char *state = status_describe(job);
    fprintf(stderr, "%s\n", state);
    free(state);
    json_decref(job);
    return result;
}

static int run_command(char **argv, const char *name, enum form form, struct error *error)
{
    const char *command = argv[1];
    struct strv folders = {0};
    int result = record_find(name, &folders, error);
    const char *newest = folders.count ? folders.items[folders.count - 1] : NULL;
    if (result == 0 && name && !newest)
        result = error_set(error, "you have no job named %s; `ddlaunch status` lists them", name);
    else if (result == 0 && form == FORM_LIVE)
        result = status_view_watch(newest, error);
    else if (result == 0 && strcmp(command, "status") == 0)
        result = name ? status_print_job(newest, form == FORM_JSON, error)
                      : status_print_list(&folders, form == FORM_JSON);
    else if (result == 0 && strcmp(command, "logs") == 0)
        result = print_output(newest, 0, error);
    else if (result == 0)
        result = follow(newest, argv, strcmp(command, "stop") == 0, error);
    strv_free(&folders);
    return result;
}

/* For --help and --version. */
static bool answer(int argc, char **argv)
{
    struct flags flags = {0};
    struct error unused;
    bool is_answered =
        flags_parse(&flags, argc - 1, argv + 1, &unused) == 0 && flags_answer(&flags);
    flags_free(&flags);
    return is_answered;
}

int jobs_main(int argc, char **argv)
{
    if (answer(argc, argv))
        return 0;
    bool is_status = strcmp(argv[1], "status") == 0, is_wrong = false;
    enum form form = FORM_TEXT;
    const char *name = NULL;
    for (int i = 2; i < argc; i++) {
        if (is_status && !form && strcmp(argv[i], "--json") == 0)
            form = FORM_JSON;
        else if (is_status && !form && strcmp(argv[i], "--watch") == 0)
            form = FORM_LIVE;
        else if (name || argv[i][0] == '-')
            is_wrong = true;
        else
            name = argv[i];
    }
    if (is_wrong || (!name && (!is_status || form == FORM_LIVE))) {
        fprintf(stderr, "Usage: ddlaunch %s %s\n", argv[1],
                is_status ? "[--json] [JOB], or --watch JOB" : "JOB");
        return EXIT_USAGE;
    }
    struct error error;
    int status = run_command(argv, name, form, &error);
    if (status < 0)
        fprintf(stderr, "ddlaunch: %s\n", error.text);
    return status < 0 ? EXIT_OWN_FAILURE : status;
}
