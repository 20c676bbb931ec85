#include "launcher/spawn/remote.h"

#include <pwd.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "launcher/spawn/deadline.h"
#include "launcher/spawn/direct.h"
#include "launcher/spawn/hop.h"
#include "launcher/spawn/openssh.h"
#include "launcher/spawn/piped.h"
#include "launcher/spawn/tail.h"

/* A jump host takes longer to let a larger crowd through, so each few remotes add a try. */
enum { TRY_LIMIT = 12, REMOTES_PER_EXTRA_TRY = 8, FIRST_PAUSE_MS = 50, DOUBLING_LIMIT = 5 };

enum { HOP_POLL_MS = 10 };

struct remote_setup {
    struct children *children;
    const struct prompts *prompts;
    struct local_user local;
    struct config_file config;
    struct hops hops;
    bool libssh_allowed;
    bool openssh_allowed;
    int remote_count;
};

struct remote {
    struct remote_setup *setup;
    struct remote_request request;
    const struct remote_handlers *handlers;
    void *context;
    struct event *next_try;
    struct deadline *login;
    char *needs_openssh; /* the reason; NULL while libssh may serve */
    int drops;
    struct hop
        *hop; /* for one try: a later one has its own, and so ssh's own words for a failure */
    bool has_sought_hop;

    /* Of the present try. */
    struct piped *child;
    bool started; /* known to be, so it is the last try */
    int64_t prompt_ms_before;
    struct buffer report;
    struct buffer errors;
};

const char *remote_signal_text(const struct remote_outcome *outcome)
{
    return outcome->exit_code < 128 + NSIG ? strsignal(outcome->exit_code - 128) : "a signal";
}

struct remote_setup *remote_setup_create(struct children *children, const struct prompts *prompts,
                                         struct error *error)
{
    const char *only = getenv("DDLAUNCH_SSH");
    bool system_only = only && strcmp(only, "system") == 0;
    bool libssh_only = only && strcmp(only, "libssh") == 0;
    if (only && *only && !system_only && !libssh_only) {
        error_write(error, "DDLAUNCH_SSH is '%s', not system or libssh", only);
        return NULL;
    }
    if (sodium_init() < 0) {
        error_write(error, "cannot start libsodium");
        return NULL;
    }
    struct remote_setup *setup = xcalloc(1, sizeof *setup);
    *setup = (struct remote_setup){
        .children = children, .prompts = prompts, .openssh_allowed = !libssh_only};
    const struct passwd *user = getpwuid(getuid()); /* ssh does not look at HOME */
    if (user && !system_only && (libssh_only || openssh_is_stock_or_absent())) {
        setup->libssh_allowed = true;
        setup->local = (struct local_user){xstrdup(user->pw_name), xstrdup(user->pw_dir)};
        config_file_read_defaults(&setup->config, setup->local.home);
    }
    setup->hops = (struct hops){children, prompts, &setup->config, &setup->local, {NULL}};
    return setup;
}

void remote_setup_destroy(struct remote_setup *setup)
{
    if (!setup)
        return;
    hops_free(&setup->hops);
    config_file_free(&setup->config);
    free(setup->local.name);
    free(setup->local.home);
    free(setup);
}

static void stop_child(struct remote *remote)
{
    piped_destroy(remote->child);
    remote->child = NULL;
    deadline_set(remote->login, 0);
}

static void leave_hop(struct remote *remote, bool has_failed)
{
    hop_leave(remote->hop, has_failed);
    remote->hop = NULL;
}

static void finish(struct remote *remote, struct remote_outcome outcome)
{
    stop_child(remote);
    remote->handlers->ended(remote->context, &outcome);
}

/* Takes over `why`, so that it outlasts a remote that the handler destroys. */
static void fail(struct remote *remote, char *why, bool already_said)
{
    finish(remote, (struct remote_outcome){REMOTE_FAILED, REMOTE_FAILED_CODE, why, already_said});
    free(why);
}

static void try_after(struct remote *remote, int64_t pause_ms)
{
    stop_child(remote);
    struct timeval pause = clock_timeval(pause_ms);
    evtimer_add(remote->next_try, &pause);
}

static bool may_try_again(const struct remote *remote)
{
    return !remote->started &&
           remote->drops + 1 < TRY_LIMIT + remote->setup->remote_count / REMOTES_PER_EXTRA_TRY;
}

/* At random, so that those who were dropped together do not come back together. */
static void back_off(struct remote *remote)
{
    uint32_t pause_ms = FIRST_PAUSE_MS
                        << (remote->drops < DOUBLING_LIMIT ? remote->drops : DOUBLING_LIMIT);
    remote->drops++;
    try_after(remote, pause_ms / 2 + randombytes_uniform(pause_ms / 2));
}

static void direct_exited(struct remote *remote, int exit_code)
{
    const char *report = buffer_text(&remote->report) + remote->started;
    if (!report[0] || report[0] == DIRECT_SIGNALLED) {
        finish(remote, (struct remote_outcome){.end = report[0] ? REMOTE_SIGNALLED : REMOTE_EXITED,
                                               .exit_code = exit_code});
    } else if (report[0] == DIRECT_HAND_OVER) {
        remote->needs_openssh = xstrdup(report + 1);
        try_after(remote, 0);
    } else if (report[0] == DIRECT_DROPPED && may_try_again(remote)) {
        back_off(remote);
    } else {
        fail(remote, xstrdup(report + 1), false);
    }
}

static void openssh_exited(struct remote *remote, int exit_code)
{
    const char *log = buffer_text(&remote->report);
    bool prompted = prompts_open_ms(remote->setup->prompts) > remote->prompt_ms_before;
    /* The master may not know that its connection is dead, as after a laptop's sleep. */
    leave_hop(remote, openssh_timed_out_at_proxy(log));
    if (exit_code != REMOTE_FAILED_CODE) {
        finish(remote, (struct remote_outcome){.end = REMOTE_EXITED, .exit_code = exit_code});
    } else if (may_try_again(remote) && prompted && openssh_timed_out_at_proxy(log)) {
        remote->request.connect_timeout_ms = 0; /* ssh's clock ran while the jump host asked */
        back_off(remote);
    } else if (may_try_again(remote) &&
               openssh_was_turned_away(log, buffer_text(&remote->errors))) {
        back_off(remote);
    } else {
        fail(remote, openssh_explain(&remote->report, &remote->errors, remote->started), true);
    }
}

static void exited_cb(void *context, int wait_status)
{
    struct remote *remote = context;
    const struct strv *runner = remote->request.runner;
    if (WIFSIGNALED(wait_status))
        fail(remote,
             xasprintf("%s ended here: %s", runner ? runner->items[0] : "ssh",
                       strsignal(WTERMSIG(wait_status))),
             false);
    else if (runner)
        finish(remote, (struct remote_outcome){.end = REMOTE_EXITED,
                                               .exit_code = WEXITSTATUS(wait_status)});
    else if (remote->needs_openssh)
        openssh_exited(remote, WEXITSTATUS(wait_status));
    else
        direct_exited(remote, WEXITSTATUS(wait_status));
}

static void mark_started(struct remote *remote)
{
    remote->started = true;
    deadline_set(remote->login, 0);
}

static void take_report(struct remote *remote, const char *bytes, size_t length)
{
    tail_add(&remote->report, bytes, length);
    if (remote->needs_openssh) {
        if (!may_try_again(remote) || !openssh_says_dropped(buffer_text(&remote->report)))
            remote->handlers->output(remote->context, true, bytes, length);
    } else if (!remote->started && remote->report.data[0] == DIRECT_STARTED) {
        mark_started(remote);
        remote->handlers->started(remote->context);
    }
}

static void data_cb(void *context, enum piped_stream stream, const char *bytes, size_t length)
{
    struct remote *remote = context;
    if (stream == PIPED_REPORT) {
        take_report(remote, bytes, length);
        return;
    }
    bool is_program = remote->needs_openssh || remote->request.runner;
    if (is_program && stream == PIPED_ERR) {
        tail_add(&remote->errors, bytes, length);
    } else if (is_program && !remote->started) {
        mark_started(remote);
        buffer_truncate(&remote->report, 0); /* the login's messages explain no later failure */
        buffer_truncate(&remote->errors, 0);
    }
    remote->handlers->output(remote->context, stream == PIPED_ERR, bytes, length);
}

static int start_openssh(struct remote *remote, struct error *error)
{
    const struct remote_request *request = &remote->request;
    if (!remote->setup->openssh_allowed)
        return error_set(error, "DDLAUNCH_SSH is libssh, which cannot serve %s",
                         remote->needs_openssh);
    char *log_path = piped_report_path(remote->child);
    char *through_hop[] = {remote->hop ? hop_option(remote->hop) : NULL, NULL};
    struct strv argv = {0}, env = {0};
    openssh_argv(&(struct openssh_call){&request->destination, request->command,
                                        remote->hop ? through_hop : request->ssh_arguments,
                                        request->replace_ssh_defaults, log_path,
                                        request->converses ? 0 : request->connect_timeout_ms},
                 &argv);
    strv_add_all(&env, environ);
    prompts_route(remote->setup->prompts, &env);
    int result = piped_start(remote->child, argv.items, env.items, error);
    if (result < 0)
        error_write_prefix(error, "OpenSSH is needed for %s", remote->needs_openssh);
    strv_free(&argv);
    strv_free(&env);
    free(through_hop[0]);
    free(log_path);
    return result;
}

static int start_runner(struct remote *remote, struct error *error)
{
    const struct remote_request *request = &remote->request;
    struct strv argv = {0};
    strv_add_all(&argv, request->runner->items);
    strv_add_all(&argv, (char *[]){"/bin/sh", "-c", (char *)request->command, NULL});
    int result = piped_start(remote->child, argv.items, request->runner_env->items, error);
    strv_free(&argv);
    return result;
}

static int start_child(struct remote *remote, struct error *error)
{
    static const struct piped_handlers handlers = {data_cb, exited_cb};
    const struct remote_request *request = &remote->request;
    struct remote_setup *setup = remote->setup;
    struct piped_options options = {.input = request->converses, .report = true};
    if (!(remote->child = piped_create(setup->children, options, &handlers, remote, error)))
        return -1;
    if (request->runner)
        return start_runner(remote, error);
    struct plan plan = {0};
    if (!remote->needs_openssh &&
        plan_make(&plan, &setup->config, &setup->local, &request->destination, error) < 0)
        remote->needs_openssh = xstrdup(error->text);
    if (!remote->needs_openssh)
        direct_prepare();
    struct direct_request direct = {&plan, request->command, request->connect_timeout_ms};
    int result = remote->needs_openssh ? start_openssh(remote, error)
                                       : piped_fork(remote->child, direct_run, &direct, error);
    plan_free(&plan);
    return result;
}

static void seek_hop(struct remote *remote)
{
    const struct remote_request *request = &remote->request;
    struct remote_setup *setup = remote->setup;
    remote->has_sought_hop = true;
    if (!request->runner && !remote->needs_openssh && setup->openssh_allowed &&
        (remote->hop = hop_join(&setup->hops, &request->destination)))
        deadline_set(remote->login, request->connect_timeout_ms);
}

/* True if the try must wait for the login to the jump host. */
static bool awaits_hop(struct remote *remote)
{
    if (!remote->has_sought_hop)
        seek_hop(remote);
    if (!remote->hop)
        return false;
    enum hop_state state = hop_state(remote->hop);
    if (state == HOP_LOGGING_IN) {
        struct timeval pause = clock_timeval(HOP_POLL_MS);
        evtimer_add(remote->next_try, &pause);
        return true;
    }
    deadline_set(remote->login, 0);
    if (state == HOP_CLOSED) {
        leave_hop(remote, true);
        return false;
    }
    char *words = hop_take_words(remote->hop);
    bool has_words = *words;
    if (has_words) { /* the handler may destroy the remote, so the try comes afterwards */
        try_after(remote, 0);
        remote->handlers->output(remote->context, true, words, strlen(words));
    }
    free(words);
    return has_words;
}

static void next_try_cb(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct remote *remote = context;
    struct error error;
    if (awaits_hop(remote))
        return;
    buffer_truncate(&remote->report, 0);
    buffer_truncate(&remote->errors, 0);
    remote->prompt_ms_before = prompts_open_ms(remote->setup->prompts);
    if (start_child(remote, &error) < 0)
        fail(remote, xstrdup(error.text), false);
    else if (remote->needs_openssh && !remote->request.converses)
        remote->handlers->started(remote->context);
    else
        deadline_set(remote->login, remote->request.connect_timeout_ms);
}

static void login_expired_cb(void *context)
{
    struct remote *remote = context;
    char *words = tail_summary(&remote->errors);
    char *why =
        xasprintf("no login within %g s%s%s", (double)remote->request.connect_timeout_ms / 1000,
                  *words ? ": " : "", words);
    free(words);
    leave_hop(remote, true);
    evtimer_del(remote->next_try);
    fail(remote, why, false);
}

struct remote *remote_start(struct remote_setup *setup, const struct remote_request *request,
                            const struct remote_handlers *handlers, void *context)
{
    struct event_base *base = children_base(setup->children);
    struct remote *remote = xcalloc(1, sizeof *remote);
    *remote = (struct remote){
        .setup = setup, .request = *request, .handlers = handlers, .context = context};
    remote->next_try = evtimer_new(base, next_try_cb, remote);
    remote->login = deadline_create(base, setup->prompts, login_expired_cb, remote);
    if (!request->runner && (!setup->libssh_allowed || request->ssh_arguments))
        remote->needs_openssh = xstrdup(setup->libssh_allowed ? "ssh arguments" : "every host");
    setup->remote_count++;
    try_after(remote, 0);
    return remote;
}

int remote_input(const struct remote *remote)
{
    return piped_input(remote->child);
}

void remote_release(struct remote *remote, int *input, int *output)
{
    piped_release(remote->child, input, output);
}

void remote_destroy(struct remote *remote)
{
    if (!remote)
        return;
    piped_destroy(remote->child);
    leave_hop(remote, false);
    remote->setup->remote_count--;
    event_free(remote->next_try);
    deadline_destroy(remote->login);
    buffer_free(&remote->report);
    buffer_free(&remote->errors);
    free(remote->needs_openssh);
    free(remote);
}
