#include "launcher/agent/ranks.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/agent/descendants.h"
#include "launcher/agent/log_folders.h"
#include "launcher/core/dry_run.h"
#include "launcher/core/rank_env.h"
#include "launcher/node/binding.h"
#include "launcher/node/oom.h"
#include "launcher/os/process.h"
#include "rendezvous/timer.h"

enum {
    SWEEP_MS = 100,
    SLOW_STOP_MS = 3000,
    STUCK_MS = 60000, /* after SIGKILL; releasing a GPU's memory can take many seconds */
    CANNOT_RUN = 127,
};

struct rank {
    struct ranks *ranks;
    int local_rank;
    pid_t pid; /* 0 once it has been reaped */
    struct rank_output *output;
    char *start_failure; /* until it has been reported */
    bool is_held;        /* its exit is yet to be reported */
    int wait_status;
};

struct ranks {
    const struct prepared *node;
    struct output *output;
    struct input *input;
    struct monitor *monitor;
    struct binding *binding;
    struct rank *items;
    int count, running;
    bool is_active;
    int64_t oom_kills;
    char *failed_folder; /* of the first rank here to fail by itself, in this attempt */

    struct timer *sweep;
    int stop_signal; /* 0 while they may run */
    int64_t stopped_ms, killed_ms;
    struct buffer signalled; /* the groups, as pid_t, that have had the stop signal */
    bool said_slow, is_patient;
    struct timer *slurm_wait; /* holds back ranks' exits and an order to stop */
    bool is_stop_held;

    const struct ranks_handlers *handlers;
    void *context;
};

static struct rank_env_facts facts_of(const struct prepared *node,
                                      const struct placement *placement)
{
    return (struct rank_env_facts){
        node->job, placement, rank_env_nccl_settings(&node->env, &node->nccl_conf),
        node->info.interfaces[placement->interface].name, node->info.slots};
}

/* A second TERM would cut a save short. */
static void signal_group_once(struct ranks *ranks, const struct descendant *child)
{
    const pid_t *groups = (const void *)ranks->signalled.data;
    for (size_t i = 0; i < ranks->signalled.length / sizeof *groups; i++)
        if (groups[i] == child->group && ranks->stop_signal != SIGKILL)
            return;
    if (ranks->stop_signal != SIGKILL)
        buffer_add(&ranks->signalled, &child->group, sizeof child->group);
    descendants_signal(child, ranks->stop_signal);
    descendants_signal(child, SIGCONT);
}

void ranks_stop(struct ranks *ranks, int signal)
{
    if (!ranks->is_active || ranks->stop_signal == SIGKILL ||
        (ranks->stop_signal && signal != SIGKILL))
        return;
    if (!ranks->stop_signal)
        ranks->stopped_ms = clock_now_ms();
    ranks->killed_ms = clock_now_ms();
    ranks->stop_signal = signal;
    monitor_end_attempt(ranks->monitor);
    for (const struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++)
        if (rank->pid)
            signal_group_once(ranks, &(struct descendant){.pid = rank->pid, .group = rank->pid});
    output_set_hurry(ranks->output, true);
    if (timer_is_set(ranks->slurm_wait))
        timer_once(ranks->slurm_wait, 0);
    timer_once(ranks->sweep, ranks->running ? SWEEP_MS : 0);
}

static void wait_for_slurm(struct ranks *ranks)
{
    if (!timer_is_set(ranks->slurm_wait))
        timer_once(ranks->slurm_wait, SLURM_SPREAD_MS);
}

/* Where one ddlaunch watches all nodes, it has done the waiting. */
void ranks_obey_stop(struct ranks *ranks, int signal)
{
    const struct job *job = ranks->node->job;
    ranks->is_stop_held = signal != SIGKILL && job->is_under_slurm &&
                          !job->policy.has_one_launcher && ranks->running && !ranks->stop_signal;
    if (ranks->is_stop_held)
        wait_for_slurm(ranks);
    else
        ranks_stop(ranks, signal);
}

void ranks_note_stop(struct ranks *ranks)
{
    for (const struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++)
        if (rank->pid)
            buffer_add(&ranks->signalled, &rank->pid, sizeof rank->pid);
    ranks_stop(ranks, SIGTERM);
}

void ranks_set_patience(struct ranks *ranks, bool is_patient)
{
    ranks->is_patient = is_patient;
}

void ranks_signal(struct ranks *ranks, int signal)
{
    for (int i = 0; i < ranks->count; i++)
        if (ranks->items[i].pid)
            kill(ranks->items[i].pid, signal);
}

static void report_start_failures(struct ranks *ranks)
{
    for (struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++) {
        char *failure = rank->start_failure;
        rank->start_failure = NULL;
        if (failure)
            ranks->handlers->exited(ranks->context,
                                    &(struct rank_exit){.local_rank = rank->local_rank,
                                                        .code = CANNOT_RUN,
                                                        .last_words = failure});
        free(failure);
    }
}

static void keep_deadlines(struct ranks *ranks, const struct descendant *child)
{
    const struct job *job = ranks->node->job;
    int64_t waited_ms = clock_now_ms() - ranks->killed_ms;
    if (ranks->stop_signal == SIGKILL && waited_ms >= STUCK_MS) {
        char *text = xasprintf("process %d (%s) is stuck in the kernel, %d s after SIGKILL",
                               child->pid, child->name, STUCK_MS / 1000);
        timer_stop(ranks->sweep);
        ranks->handlers->stuck(ranks->context, text);
        free(text);
    } else if (ranks->is_patient) {
        return;
    } else if (ranks->stop_signal != SIGKILL && waited_ms >= job->shutdown_timeout_ms) {
        session_say(ranks->node->session, CHANNEL_NODE_NOTICE,
                    "killing what still runs after %g s (--shutdown-timeout)",
                    (double)job->shutdown_timeout_ms / 1000);
        ranks_stop(ranks, SIGKILL);
    } else if (ranks->stop_signal != SIGKILL && waited_ms >= SLOW_STOP_MS && !ranks->said_slow) {
        ranks->said_slow = true;
        session_say(ranks->node->session, CHANNEL_NODE_NOTICE,
                    "waiting up to %g s for processes to end",
                    (double)job->shutdown_timeout_ms / 1000);
    }
}

/* Signals the orphans that have come to us, and notices when nothing is left. */
static void sweep_cb(void *context)
{
    struct ranks *ranks = context;
    report_start_failures(ranks);
    /* What the ranks leave behind gets TERM, since a shell's background jobs ignore INT. */
    if (!ranks->running && ranks->stop_signal && ranks->stop_signal != SIGTERM &&
        ranks->stop_signal != SIGKILL) {
        ranks->stop_signal = SIGTERM;
        buffer_free(&ranks->signalled);
    }
    if (!ranks->running)
        ranks_stop(ranks, SIGTERM);
    if (!ranks->stop_signal)
        return;
    size_t count;
    struct descendant *children = descendants_list(&count);
    const struct descendant *remaining = NULL;
    for (const struct descendant *child = children; child < children + count; child++) {
        bool is_rank = false;
        for (int i = 0; i < ranks->count; i++)
            is_rank |= ranks->items[i].pid == child->pid;
        if (!is_rank && children_is_watched(ranks->node->children, child->pid))
            continue; /* one of the agent's own helpers */
        signal_group_once(ranks, child);
        if (strcmp(child->name, "nvidia-smi") != 0) /* a sick driver may never let it go */
            remaining = child;
    }
    if (remaining || ranks->running) {
        timer_once(ranks->sweep, SWEEP_MS);
        if (remaining)
            keep_deadlines(ranks, remaining);
    } else {
        timer_stop(ranks->sweep);
        ranks->is_active = false;
        output_end_attempt(ranks->output);
        ranks->handlers->idle(ranks->context);
    }
    free(children);
}

static void orphan_exited_cb(void *context, pid_t pid, int wait_status)
{
    (void)pid, (void)wait_status;
    struct ranks *ranks = context;
    if (ranks->is_active && ranks->stop_signal && !ranks->running)
        timer_once(ranks->sweep, 0);
}

/* A shell that wraps the rank reports its child's SIGKILL as 137. */
static bool was_out_of_memory(struct ranks *ranks, const struct rank_exit *exit)
{
    return (exit->signal == SIGKILL || exit->code == 128 + SIGKILL) && ranks->oom_kills >= 0 &&
           oom_kill_count() > ranks->oom_kills;
}

static void report_exit(struct rank *rank, int wait_status)
{
    struct ranks *ranks = rank->ranks;
    struct arena arena = {0};
    struct rank_exit exit = {.local_rank = rank->local_rank,
                             .code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                             .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
                             .was_told_to_stop = ranks->stop_signal != 0};
    rank->is_held = false;
    if (--ranks->running == 0)
        timer_once(ranks->sweep, 0);
    exit.out_of_memory = was_out_of_memory(ranks, &exit);
    output_testify(rank->output, ranks->stop_signal ? ranks->stopped_ms : 0, &exit, &arena);
    if (wait_status && !ranks->failed_folder && exit.log_path &&
        (!exit.was_told_to_stop || exit.was_failing))
        ranks->failed_folder = xstrdup(exit.log_path);
    ranks->handlers->exited(ranks->context, &exit);
    arena_free(&arena);
}

static void release_held_cb(void *context)
{
    struct ranks *ranks = context;
    for (struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++)
        if (rank->is_held)
            report_exit(rank, rank->wait_status);
    if (ranks->is_stop_held)
        ranks_stop(ranks, SIGTERM);
}

/* Slurm signals one process after another, so a rank may be gone before we know why. */
static void rank_exited_cb(void *context, pid_t pid, int wait_status)
{
    (void)pid;
    struct rank *rank = context;
    struct ranks *ranks = rank->ranks;
    int code = process_exit_code(wait_status);
    rank->pid = 0;
    monitor_set_pid(rank->ranks->monitor, rank->local_rank, 0);
    rank->wait_status = wait_status;
    rank->is_held = ranks->node->job->is_under_slurm && !ranks->stop_signal &&
                    (code == 128 + SIGTERM || code == EXIT_PREEMPTED);
    if (rank->is_held)
        wait_for_slurm(ranks);
    else
        report_exit(rank, wait_status);
}

static void bind_cb(void *context)
{
    const struct rank *rank = context;
    binding_apply(rank->ranks->binding, rank->local_rank);
}

static void make_env(const struct rank *rank, const struct rank_env_facts *facts, struct strv *env)
{
    const char *folder = output_folder(rank->output);
    strv_add_all(env, rank->ranks->node->env.items);
    rank_env_for_node(env, facts);
    rank_env_for_rank(env, facts, rank->local_rank);
    monitor_add_env(rank->ranks->monitor, rank->local_rank, env);
    strv_setenv(env, "DDLAUNCH_CORES", "%d",
                binding_core_count(rank->ranks->binding, rank->local_rank));
    strv_setenv(env, "TORCHELASTIC_ERROR_FILE", "%s%s", folder ? folder : "",
                folder ? "/error.json" : "");
}

static int start_rank(struct rank *rank, const struct rank_env_facts *facts, struct error *error)
{
    struct ranks *ranks = rank->ranks;
    int global_rank = facts->placement->first_rank + rank->local_rank;
    struct process_options options = {.stdio = {PROCESS_NULL},
                                      .new_session = true,
                                      .death_signal = SIGKILL,
                                      .prepare = bind_cb,
                                      .context = rank};
    rank->output = output_add_rank(ranks->output, facts->placement->attempt, global_rank,
                                   rank->local_rank, options.stdio + 1, error);
    if (!rank->output)
        return -1;
    if (global_rank == 0)
        options.stdio[0] = input_connect(ranks->input);
    struct strv argv = {0}, env = {0};
    program_arguments(&ranks->node->program, facts->job, rank->local_rank, &argv);
    make_env(rank, facts, &env);
    pid_t pid = process_start(argv.items, env.items, &options, error);
    for (size_t i = 0; i < COUNT_OF(options.stdio); i++)
        file_close(&options.stdio[i]);
    strv_free(&argv);
    strv_free(&env);
    if (pid < 0)
        return -1;
    rank->pid = pid;
    monitor_set_pid(ranks->monitor, rank->local_rank, pid);
    ranks->running++;
    children_watch(ranks->node->children, pid, rank_exited_cb, rank);
    return 0;
}

void ranks_start(struct ranks *ranks, const struct placement *placement)
{
    struct rank_env_facts facts = facts_of(ranks->node, placement);
    ranks->is_active = true;
    ranks->stop_signal = 0;
    ranks->said_slow = ranks->is_stop_held = false;
    timer_stop(ranks->slurm_wait);
    free(ranks->failed_folder);
    ranks->failed_folder = NULL;
    ranks->oom_kills = oom_kill_count();
    buffer_free(&ranks->signalled);
    monitor_begin_attempt(ranks->monitor, placement);
    for (struct rank *rank = ranks->items; rank < ranks->items + ranks->count; rank++) {
        struct error error;
        if (start_rank(rank, &facts, &error) < 0) {
            rank->start_failure = xstrdup(error.text);
            timer_once(ranks->sweep, 0);
        }
    }
}

char *ranks_describe(const struct ranks *ranks, const struct placement *placement)
{
    const struct prepared *node = ranks->node;
    struct rank_env_facts facts = facts_of(node, placement);
    return dry_run_describe(&facts, node->workdir, &node->program.argv, &node->env);
}

bool ranks_are_idle(const struct ranks *ranks)
{
    return !ranks || !ranks->is_active;
}

struct ranks *ranks_create(const struct prepared *node, struct output *output, struct input *input,
                           struct monitor *monitor, const struct ranks_handlers *handlers,
                           void *context)
{
    const char *mode = node->job->numa_binding;
    struct ranks *ranks = xcalloc(1, sizeof *ranks);
    *ranks = (struct ranks){
        .node = node,
        .output = output,
        .input = input,
        .monitor = monitor,
        .binding = binding_plan(node->info.slots, &node->gpus, *mode ? mode : NULL),
        .items = xcalloc((size_t)node->info.slots, sizeof *ranks->items),
        .count = node->info.slots,
        .sweep = timer_new(children_base(node->children), sweep_cb, ranks),
        .slurm_wait = timer_new(children_base(node->children), release_held_cb, ranks),
        .handlers = handlers,
        .context = context,
    };
    for (int i = 0; i < ranks->count; i++)
        ranks->items[i] = (struct rank){.ranks = ranks, .local_rank = i};
    children_on_orphan(node->children, orphan_exited_cb, ranks);
    return ranks;
}

void ranks_destroy(struct ranks *ranks)
{
    if (!ranks)
        return;
    for (int i = 0; i < ranks->count; i++)
        free(ranks->items[i].start_failure);
    log_folders_pass_on_error(ranks->failed_folder,
                              strv_getenv(&ranks->node->env, "TORCHELASTIC_ERROR_FILE"));
    free(ranks->failed_folder);
    binding_destroy(ranks->binding);
    timer_free(ranks->sweep);
    timer_free(ranks->slurm_wait);
    buffer_free(&ranks->signalled);
    free(ranks->items);
    free(ranks);
}
