#include "launcher/ddsh/run.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <sys/wait.h>

#include "launcher/ddsh/command.h"
#include "launcher/ddsh/interrupt.h"
#include "launcher/ddsh/output.h"
#include "launcher/os/process.h"
#include "launcher/spawn/deadline.h"
#include "launcher/spawn/piped.h"

enum { TIMED_OUT_CODE = 254, GRACE_MS = 2000 };

struct job {
    TAILQ_ENTRY(job) link;
    struct run *run;
    size_t index;
    struct command command;
    struct remote *remote;
    struct piped *local;
    struct deadline *deadline;
    bool started;
    bool stopping; /* how it ends is then our doing, and not reported */
};

struct run {
    const struct options *options;
    const struct run_tools *tools;
    char *const *words;
    bool is_line;
    struct output *output;
    TAILQ_HEAD(, job) jobs;
    int running;
    size_t next;
    int largest_status;
    bool failed;
    bool ending;
};

static void record_failure(struct run *run, int status)
{
    run->failed = true;
    if (status > run->largest_status)
        run->largest_status = status;
}

static void close_job(struct job *job)
{
    struct run *run = job->run;
    output_end_host(run->output, job->index);
    TAILQ_REMOVE(&run->jobs, job, link);
    run->running--;
    remote_destroy(job->remote);
    piped_destroy(job->local);
    deadline_destroy(job->deadline);
    command_free(&job->command);
    free(job);
}

/* A local command gets a moment to clean up. A remote one only loses its connection. */
static void stop_job(struct job *job)
{
    if (!job->local) {
        close_job(job);
    } else if (!job->stopping) {
        job->stopping = true;
        piped_signal(job->local, SIGTERM);
        deadline_set(job->deadline, GRACE_MS);
    }
}

static void expired_cb(void *context)
{
    struct job *job = context;
    if (job->stopping) {
        close_job(job);
        return;
    }
    output_note(job->run->output, job->index, "command timeout");
    record_failure(job->run, TIMED_OUT_CODE);
    stop_job(job);
}

static void started_cb(void *context)
{
    struct job *job = context;
    job->started = true;
    deadline_set(job->deadline, job->run->options->command_timeout_ms);
}

static void output_cb(void *context, bool is_error, const char *bytes, size_t length)
{
    struct job *job = context;
    output_add(job->run->output, job->index, is_error, bytes, length);
}

/* pdsh takes a signal for success under exec, and hears of it as 255 from ssh. */
static int signal_status(const struct run *run, bool is_local, int exit_code)
{
    return !run->options->as_pdsh ? exit_code : is_local ? 0 : REMOTE_FAILED_CODE;
}

static void ended_cb(void *context, const struct remote_outcome *outcome)
{
    struct job *job = context;
    struct run *run = job->run;
    size_t index = job->index;
    bool is_local = job->command.is_local, stopped = job->stopping;
    int code = outcome->exit_code;
    close_job(job);
    if (stopped || code == 0)
        return;
    if (outcome->end == REMOTE_SIGNALLED) {
        output_note(run->output, index, "ended by a signal: %s", remote_signal_text(outcome));
        code = signal_status(run, is_local, code);
    } else if (outcome->end == REMOTE_FAILED && !outcome->already_said) {
        output_note(run->output, index, "%s", outcome->why);
    } else {
        output_note(run->output, index, "exited with exit code %d", code);
    }
    record_failure(run, code);
}

static void local_data_cb(void *context, enum piped_stream stream, const char *bytes, size_t length)
{
    output_cb(context, stream == PIPED_ERR, bytes, length);
}

static void local_exited_cb(void *context, int wait_status)
{
    ended_cb(context, &(struct remote_outcome){.end = WIFSIGNALED(wait_status) ? REMOTE_SIGNALLED
                                                                               : REMOTE_EXITED,
                                               .exit_code = process_exit_code(wait_status)});
}

static void start_local(struct job *job)
{
    static const struct piped_handlers handlers = {local_data_cb, local_exited_cb};
    struct error error;
    job->local = piped_create(job->run->tools->children, (struct piped_options){.until_eof = true},
                              &handlers, job, &error);
    if (job->local && piped_start(job->local, job->command.argv.items, NULL, &error) == 0)
        started_cb(job);
    else
        ended_cb(job,
                 &(struct remote_outcome){REMOTE_FAILED, REMOTE_FAILED_CODE, error.text, false});
}

static void start_job(struct run *run)
{
    static const struct remote_handlers handlers = {started_cb, output_cb, ended_cb};
    const struct run_tools *tools = run->tools;
    struct job *job = xcalloc(1, sizeof *job);
    job->run = run;
    job->index = run->next++;
    job->deadline =
        deadline_create(children_base(tools->children), tools->prompts, expired_cb, job);
    command_make(&job->command, run->options, job->index, run->words, run->is_line);
    output_begin_host(run->output, job->index);
    TAILQ_INSERT_TAIL(&run->jobs, job, link);
    run->running++;
    if (job->command.is_local)
        start_local(job);
    else
        job->remote = remote_start(tools->remotes, &job->command.request, &handlers, job);
}

static void interrupted_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct run *run = context;
    eventfd_read(fd, &(eventfd_t){0});
    if (interrupt_signal())
        return;
    for (struct job *job = TAILQ_FIRST(&run->jobs); job; job = TAILQ_NEXT(job, link))
        output_note(run->output, job->index, job->started ? "command in progress" : "connecting");
    fprintf(stderr, "%s: interrupt (one more within 1 s to abort)\n",
            program_invocation_short_name);
}

static bool must_end(const struct run *run)
{
    return interrupt_signal() || output_failure(run->output) ||
           (run->failed && run->options->fail_fast);
}

static bool has_more(const struct run *run)
{
    return run->next < run->options->targets.count && !must_end(run);
}

static void run_jobs(struct run *run)
{
    while (run->running || has_more(run)) {
        if (run->running < run->options->fanout && has_more(run)) {
            start_job(run);
        } else if (must_end(run) && !run->ending) {
            run->ending = true;
            for (struct job *job = TAILQ_FIRST(&run->jobs), *next; job; job = next) {
                next = TAILQ_NEXT(job, link);
                stop_job(job);
            }
        } else {
            event_base_loop(children_base(run->tools->children), EVLOOP_ONCE);
        }
    }
}

static int exit_status(const struct run *run, struct error *error)
{
    const struct options *options = run->options;
    int failure = output_failure(run->output), signal = interrupt_signal();
    if (signal)
        return options->as_pdsh && signal == SIGINT ? EXIT_FAILURE : 128 + signal;
    if (failure == EPIPE)
        return 128 + SIGPIPE;
    if (failure)
        return error_set(error, "cannot write the output: %s", strerror(failure));
    if (options->as_pdsh && run->failed && options->fail_fast)
        return EXIT_FAILURE;
    return options->as_pdsh && !options->largest_status ? 0 : run->largest_status;
}

int run_everywhere(const struct options *options, const struct run_tools *tools, char *const *words,
                   bool is_line, struct error *error)
{
    int signals = interrupt_catch(options->batch, error);
    if (signals < 0)
        return -1;
    struct run run = {options, tools, words, is_line, .output = output_create(options)};
    TAILQ_INIT(&run.jobs);
    struct event *interrupted = event_new(children_base(tools->children), signals,
                                          EV_READ | EV_PERSIST, interrupted_cb, &run);
    event_add(interrupted, NULL);
    run_jobs(&run);
    output_finish(run.output);
    int status = exit_status(&run, error);
    output_destroy(run.output);
    event_free(interrupted);
    interrupt_release();
    return status;
}
