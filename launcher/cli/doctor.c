#include "launcher/cli/doctor.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json_text.h"
#include "launcher/cli/run.h"
#include "launcher/cli/settings.h"
#include "launcher/core/diagnosis.h"
#include "launcher/doctor/examine.h"

enum { EXIT_UNFIT = 1, LATECOMER_MS = 8000, JOIN_MS = 15000, REPORTS_LIMIT_BYTES = 256 << 20 };

/* Spares are examined too, and a host that fails does not keep the others from it. */
static void take_every_host(struct launch *launch)
{
    struct policy *policy = &launch->job.policy;
    for (size_t i = 0; i < launch->hosts.count; i++)
        launch->hosts.items[i].spare = false;
    policy->min_nodes = 1;
    policy->max_nodes = (int)launch->hosts.count;
    policy->last_call_ms = LATECOMER_MS;
    policy->join_timeout_ms = JOIN_MS;
}

static int plan(struct flags *flags, struct launch *launch, struct error *error)
{
    static const enum flag refused[] = {FLAG_DETACH, FLAG_DRY_RUN, FLAG_REDIRECTS,
                                        FLAG_LOCAL_RANKS_FILTER, FLAG_VIRTUAL_LOCAL_RANK};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (flags_get(flags, refused[i]))
            return error_set(error, "doctor does not take --%s", flags_name(refused[i]));
    if (flags->command.count)
        return error_set(error, "doctor runs no program, but was given %s",
                         flags->command.items[0]);
    strv_add(&flags->command, "doctor");
    if (settings_make(flags, launch, error) < 0)
        return -1;
    struct job *job = &launch->job;
    job->run_mode = RUN_DOCTOR;
    job->has_no_hook = true;
    job->rank0_hosts_store = false;
    job->policy.max_restarts = 0;
    if (!launch->slots_are_given && job->slots == 1)
        job->slots = SLOTS_GPUS_OR_ONE;
    if (job->policy.has_one_launcher)
        take_every_host(launch);
    return 0;
}

/* Returns the launch's status, with what its ranks printed. */
static int run_quietly(struct launch *launch, char **argv, struct buffer *output,
                       struct error *error)
{
    int file = memfd_create("reports", MFD_CLOEXEC);
    int shown = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), status;
    char *path = xasprintf("/proc/self/fd/%d", file);
    if (file < 0 || shown < 0 || dup2(file, STDOUT_FILENO) < 0)
        status = error_errno(error, "cannot make a file for the reports");
    else if ((status = run_job(launch, argv, VIEWER_OWNER, error)) >= 0 &&
             file_read(path, REPORTS_LIMIT_BYTES, output, error) < 0)
        status = -1;
    if (shown >= 0)
        dup2(shown, STDOUT_FILENO);
    file_close(&shown);
    file_close(&file);
    free(path);
    return status;
}

static json_t *diagnose(const struct launch *launch, const char *output, size_t *report_count)
{
    json_t *nodes = json_array();
    for (const char *next = output; (next = strstr(next, EXAMINE_MARK));
         next += strcspn(next, "\n"))
        json_array_append_new(
            nodes, json_loads(next + strlen(EXAMINE_MARK), JSON_DISABLE_EOF_CHECK, NULL));
    struct strv listed = {0};
    for (size_t i = 0; i < launch->hosts.count && launch->spawner != SPAWNER_LOCAL; i++)
        strv_add(&listed, launch->hosts.items[i].name);
    json_t *findings = diagnosis_make(nodes, &listed);
    *report_count = json_array_size(nodes);
    strv_free(&listed);
    json_decref(nodes);
    return findings;
}

static void print_line(const char *level, const char *check, const char *hosts, const char *text)
{
    char *line = xasprintf("%-4s %-10s %s: %s", level, check, hosts, text);
    text_blank_controls(line, strlen(line), "");
    puts(line);
    free(line);
}

static int print_findings(json_t *findings, bool has_run, bool as_json)
{
    json_t *finding;
    size_t at, failures = !has_run;
    json_array_foreach (findings, at, finding) {
        failures += strcmp(json_text_at(finding, "level"), "FAIL") == 0;
        if (!as_json)
            print_line(json_text_at(finding, "level"), json_text_at(finding, "check"),
                       json_text_at(finding, "hosts"), json_text_at(finding, "text"));
        if (!as_json && *json_text_at(finding, "cure"))
            print_line("", "", "cure", json_text_at(finding, "cure"));
    }
    json_t *whole = json_pack("{sb sO}", "fit", !failures, "findings", findings);
    if (as_json)
        json_dumpf(whole, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    puts(as_json ? "" : failures ? "Not fit to train on." : "Fit to train on.");
    json_decref(whole);
    return failures ? EXIT_UNFIT : 0;
}

static int examine(struct launch *launch, char **argv, bool as_json, struct error *error)
{
    struct buffer output = {0};
    int status =
        settings_resolve(launch, error) < 0 ? -1 : run_quietly(launch, argv, &output, error);
    if (status >= 0 && status != 128 + SIGINT && status != 128 + SIGTERM) {
        size_t reports;
        json_t *findings = diagnose(launch, buffer_text(&output), &reports);
        status = print_findings(findings, status == 0 && reports > 0, as_json);
        json_decref(findings);
    }
    buffer_free(&output);
    return status < 0 ? -EXIT_OWN_FAILURE : status;
}

int doctor_main(int argc, char **argv)
{
    struct strv words = {0};
    bool as_json = false;
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--json") == 0)
            as_json = true;
        else
            strv_add(&words, argv[i]);
    struct flags flags = {0};
    struct launch launch = {0};
    struct error error;
    int status = 0; /* negative with an error to print */
    if (flags_parse(&flags, (int)words.count, words.items, &error) < 0)
        status = -EXIT_USAGE;
    else if (!flags_answer(&flags))
        status = plan(&flags, &launch, &error) < 0 ? -EXIT_USAGE
                                                   : examine(&launch, argv, as_json, &error);
    if (status < 0)
        fprintf(stderr, "ddlaunch: %s\n", error.text);
    settings_free(&launch);
    flags_free(&flags);
    strv_free(&words);
    return abs(status);
}
