#include "launcher/agent/monitor.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "launcher/agent/hook_files.h"
#include "launcher/agent/ras.h"
#include "launcher/core/contexts.h"
#include "launcher/core/pulse.h"
#include "launcher/node/gpu_health.h"
#include "launcher/node/processes.h"
#include "rendezvous/timer.h"

enum {
    READ_BYTES = 16384,
    GIL_HELD_MS = 1500, /* of silence from the hook's thread, before the stack is asked for */
    FOREIGN_STORE_MS = 3000,
    GPU_MS = 5000,
    HUNG_GPU_MS = 300000, /* each nvidia-smi that hangs may stay for ever */
    RAS_MS = 2000,
    RAS_PER_RANK_MS = 20, /* every node's query is answered by all ranks */
};

struct watched {
    char *path;
    int fd;
    struct event *readable;
    struct pulse pulse;
    int64_t quiet_ms, hook_silent_ms, store_ms, ask_at_ms;
    bool is_told_by_ras;
};

struct monitor {
    const struct prepared *node;
    char *folder; /* NULL if it could not be made */
    struct watched *ranks;
    pid_t *pids;
    int count;
    struct placement placement;
    struct timer *tick;
    int64_t ticked_ms;
    struct processes processes;
    struct gpu_health health;
    int64_t gpus_due_ms, ras_due_ms;
    int ras_port; /* 0: none */
    struct ras_query *ras;
    bool said_store, said_hung;
    monitor_cb *callback;
    void *context;
};

static void pipe_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct watched *rank = context;
    char bytes[READ_BYTES];
    ssize_t got = read(fd, bytes, sizeof bytes);
    if (got > 0)
        pulse_feed(&rank->pulse, (int64_t)(clock_now_seconds() * 1e6), bytes, (size_t)got);
}

/* Python's handler prints the stack with no need of the GIL. Any other program ignores SIGURG. */
static void ask_for_stack(struct monitor *m, struct watched *rank)
{
    const struct process_sample *process = processes_find(&m->processes, rank->pulse.hook_pid);
    if (rank->hook_silent_ms < GIL_HELD_MS)
        rank->ask_at_ms = GIL_HELD_MS;
    if (!process || process->state != RANK_RUNNING || rank->hook_silent_ms < rank->ask_at_ms)
        return;
    rank->ask_at_ms *= 2;
    syscall(SYS_tgkill, process->pid, process->pid, SIGURG);
}

static void explain_store(struct monitor *m, const struct pulse *pulse)
{
    m->said_store = true;
    session_say(
        m->node->session, CHANNEL_NODE_NOTICE,
        "the program is waiting for a store at %s, which nobody serves: %s", pulse->foreign_store,
        pulse->is_store_local
            ? "that address is this host, and rank 0 is on another. Let the program use the "
              "MASTER_ADDR and MASTER_PORT that it is given; a port of its own needs --store rank0."
            : "it sets its own MASTER_PORT or tcp:// address, but PyTorch leaves the store to the "
              "launcher. Run it with --store rank0, where PyTorch hosts the store.");
}

static void pass_time(struct monitor *m, struct watched *rank, int64_t elapsed_ms)
{
    struct pulse *pulse = &rank->pulse;
    rank->quiet_ms = pulse->has_progressed ? 0 : rank->quiet_ms + elapsed_ms;
    rank->hook_silent_ms = pulse->has_hook_spoken ? 0 : rank->hook_silent_ms + elapsed_ms;
    rank->store_ms = *pulse->foreign_store ? rank->store_ms + elapsed_ms : 0;
    pulse->has_progressed = pulse->has_hook_spoken = false;
    ask_for_stack(m, rank);
    if (rank->store_ms >= FOREIGN_STORE_MS && !m->said_store)
        explain_store(m, pulse);
}

static void poll_gpus(struct monitor *m, int64_t now_ms)
{
    if (m->health.is_hung && !m->said_hung)
        session_say(m->node->session, CHANNEL_NODE_NOTICE,
                    "nvidia-smi does not answer, so the GPUs' health is unknown");
    m->said_hung |= m->health.is_hung;
    if (m->health.capture || now_ms < m->gpus_due_ms + (m->health.is_hung ? HUNG_GPU_MS : 0))
        return;
    m->gpus_due_ms = now_ms + GPU_MS;
    gpu_health_read(&m->health);
}

static bool needs_ras(const struct watched *rank)
{
    return rank->is_told_by_ras || !rank->pulse.vitals.tells_waits;
}

static void ras_answered_cb(void *context, const struct ras_process *found, int count)
{
    struct monitor *m = context;
    m->ras = NULL;
    for (int i = 0; i < m->count; i++)
        m->ranks[i].pulse.vitals.is_waiting &= !m->ranks[i].is_told_by_ras;
    for (const struct ras_process *each = found; count && each < found + count; each++) {
        const struct process_sample *process = processes_find(&m->processes, each->pid);
        struct watched *rank = process ? &m->ranks[process->owner] : NULL;
        if (!rank || !needs_ras(rank))
            continue;
        struct rank_vitals *vitals = &rank->pulse.vitals;
        rank->pulse.has_progressed |= vitals->collectives != each->collectives;
        rank->is_told_by_ras = vitals->tells_waits = true;
        vitals->collectives = each->collectives;
        vitals->is_waiting = each->is_ahead;
    }
}

/* Only for ranks that do not speak for themselves. */
static void poll_ras(struct monitor *m, int64_t now_ms)
{
    bool is_needed = false;
    for (int i = 0; i < m->count; i++) {
        m->ranks[i].is_told_by_ras &= !m->ranks[i].pulse.vitals.samples;
        is_needed |= needs_ras(&m->ranks[i]);
    }
    if (!is_needed || !m->ras_port || m->ras || now_ms < m->ras_due_ms)
        return;
    m->ras_due_ms = now_ms + RAS_MS + RAS_PER_RANK_MS * m->placement.world_size;
    m->ras =
        ras_ask(children_base(m->node->children), m->ras_port, &m->node->info, ras_answered_cb, m);
}

static struct rank_vitals vitals_of(const struct monitor *m, int local_rank, struct arena *arena)
{
    const struct watched *rank = &m->ranks[local_rank];
    const struct process_sample *stuck = processes_most_stuck(&m->processes, local_rank);
    struct rank_vitals vitals = rank->pulse.vitals;
    vitals.quiet_ms = rank->quiet_ms;
    vitals.place = rank->pulse.place;
    /* A rank that waits lets the hook's thread run, so its last word is out of date. */
    vitals.is_waiting &= !rank->pulse.hook_pid || rank->hook_silent_ms < 2 * GIL_HELD_MS;
    if (!m->pids[local_rank]) {
        vitals.state = RANK_EXITED;
    } else if (stuck) {
        vitals.state = stuck->state;
        vitals.state_ms = stuck->unchanged_ms;
        vitals.process = processes_describe(stuck, arena);
    }
    return vitals;
}

static struct vitals gather(const struct monitor *m, struct arena *arena)
{
    struct vitals vitals = {.ranks = arena_array(arena, (size_t)m->count, sizeof *vitals.ranks),
                            .rank_count = m->count,
                            .gpus = m->health.gpus,
                            .gpu_count = (int)m->node->gpus.count,
                            .gpu_readings = m->health.readings};
    for (int i = 0; i < m->count; i++)
        vitals.ranks[i] = vitals_of(m, i, arena);
    int64_t *used_mib =
        arena_array(arena, (size_t)m->count * m->node->gpus.count + 1, sizeof *used_mib);
    for (int i = 0; i < m->health.context_count; i++) {
        const struct gpu_context *context = &m->health.contexts[i];
        const struct process_sample *process = processes_find(&m->processes, context->pid);
        if (process)
            used_mib[process->owner * vitals.gpu_count + context->gpu] += MAX(context->used_mib, 1);
    }
    contexts_assign(&vitals, used_mib);
    return vitals;
}

static void tick_cb(void *context)
{
    struct monitor *m = context;
    /* Time in which the whole node was frozen, as by a scheduler, is nobody's hang. */
    int64_t now_ms = clock_now_ms(), elapsed_ms = MIN(now_ms - m->ticked_ms, 2 * VITALS_MS);
    m->ticked_ms = now_ms;
    processes_update(&m->processes, m->pids, m->count, elapsed_ms);
    for (int i = 0; i < m->count; i++)
        pass_time(m, &m->ranks[i], elapsed_ms);
    poll_gpus(m, now_ms);
    poll_ras(m, now_ms);
    struct arena arena = {0};
    struct vitals vitals = gather(m, &arena);
    session_show(m->node->session, &(struct channel_message){.type = CHANNEL_VITALS,
                                                             .placement = m->placement,
                                                             .vitals = vitals});
    for (int i = 0; i < m->count && !m->node->job->is_private; i++)
        vitals.ranks[i].place = vitals.ranks[i].process = NULL;
    m->callback(m->context, &vitals);
    arena_free(&arena);
}

void monitor_pass_on(const struct monitor *m, const struct control *message)
{
    const struct warning *warning = &message->warning;
    session_offer(m->node->session, (struct channel_message){.type = CHANNEL_WARNING,
                                                             .number = message->round,
                                                             .text = message->text,
                                                             .warning = *warning});
    if (m->node->job->is_private || warning->is_over || warning->kind > WARNING_HANG)
        return;
    struct arena arena = {0};
    for (int i = 0; i < warning->rank_count; i++) {
        int rank = warning->ranks[i], local_rank = rank - m->placement.first_rank;
        if (local_rank < 0 || local_rank >= m->count)
            continue;
        struct rank_vitals vitals = vitals_of(m, local_rank, &arena);
        if (vitals.process)
            session_say(m->node->session, CHANNEL_NOTICE, "rank %d: %s", rank, vitals.process);
        else if (*vitals.place)
            session_say(m->node->session, CHANNEL_NOTICE, "rank %d is at %s", rank, vitals.place);
    }
    arena_free(&arena);
}

void monitor_add_env(const struct monitor *m, int local_rank, struct strv *env)
{
    const char *python_path = strv_getenv(env, "PYTHONPATH");
    strv_unsetenv(env, "DDLAUNCH_HOOKED");
    strv_setenv(env, "DDLAUNCH_HEARTBEAT", "%s",
                m->ranks[local_rank].fd < 0 ? "/dev/null" : m->ranks[local_rank].path);
    if (m->ras_port && !strv_getenv(env, "NCCL_RAS_ADDR"))
        strv_setenv(env, "NCCL_RAS_ADDR", "127.0.0.1:%d", m->ras_port);
    if (!m->folder || m->node->job->has_no_hook)
        return;
    bool has_more = python_path && *python_path;
    char *path = xasprintf("%s%s%s", m->folder, has_more ? ":" : "", has_more ? python_path : "");
    strv_setenv(env, "PYTHONPATH", "%s", path);
    free(path);
}

void monitor_set_pid(struct monitor *m, int local_rank, pid_t pid)
{
    m->pids[local_rank] = pid;
}

/* NCCL's default port is shared by all jobs on a node. An address that the user chose is left to
 * the user. */
static int choose_ras_port(const struct prepared *node)
{
    return node->gpus.count && !strv_getenv(&node->env, "NCCL_RAS_ADDR") &&
                   !strv_getenv(&node->nccl_conf, "NCCL_RAS_ADDR")
               ? MAX(socket_free_port(ADDRESS_LOOPBACK), 0)
               : 0;
}

void monitor_begin_attempt(struct monitor *m, const struct placement *placement)
{
    char stale[READ_BYTES];
    for (struct watched *rank = m->ranks; rank < m->ranks + m->count; rank++) {
        while (rank->fd >= 0 && read(rank->fd, stale, sizeof stale) > 0)
            ;
        *rank = (struct watched){.path = rank->path, .fd = rank->fd, .readable = rank->readable};
    }
    m->placement = *placement;
    m->ras_port = choose_ras_port(m->node);
    m->ticked_ms = clock_now_ms();
    if (m->node->job->run_mode != RUN_DOCTOR) /* which says the same things itself */
        timer_every(m->tick, VITALS_MS);
}

void monitor_end_attempt(struct monitor *m)
{
    timer_stop(m->tick);
    ras_cancel(m->ras);
    m->ras = NULL;
}

/* We hold the pipe open for writing too, so that it never reads as ended. */
static void open_pipe(struct monitor *m, int local_rank)
{
    struct watched *rank = &m->ranks[local_rank];
    rank->fd = -1;
    rank->path = m->folder ? xasprintf("%s/heartbeat%d", m->folder, local_rank) : NULL;
    if (rank->path && mkfifo(rank->path, 0600) == 0)
        rank->fd = open(rank->path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (rank->fd < 0)
        return;
    rank->readable =
        event_new(children_base(m->node->children), rank->fd, EV_READ | EV_PERSIST, pipe_cb, rank);
    event_add(rank->readable, NULL);
}

struct monitor *monitor_create(const struct prepared *node, monitor_cb *callback, void *context)
{
    struct error error;
    struct monitor *m = xcalloc(1, sizeof *m);
    *m = (struct monitor){.node = node,
                          .folder = hook_files_create(!node->job->has_no_hook, &error),
                          .ranks = xcalloc((size_t)node->info.slots, sizeof *m->ranks),
                          .pids = xcalloc((size_t)node->info.slots, sizeof *m->pids),
                          .count = node->info.slots,
                          .tick = timer_new(children_base(node->children), tick_cb, m),
                          .callback = callback,
                          .context = context};
    if (!m->folder)
        session_say(node->session, CHANNEL_NODE_NOTICE, "hangs and stragglers go unseen: %s",
                    error.text);
    for (int i = 0; i < m->count; i++)
        open_pipe(m, i);
    gpu_health_init(&m->health, &node->gpus, node->children, &node->env);
    return m;
}

void monitor_destroy(struct monitor *m)
{
    if (!m)
        return;
    struct error unused;
    monitor_end_attempt(m);
    for (struct watched *rank = m->ranks; rank < m->ranks + m->count; rank++) {
        if (rank->readable)
            event_free(rank->readable);
        file_close(&rank->fd);
        free(rank->path);
    }
    if (m->folder)
        file_remove_tree(m->folder, &unused);
    gpu_health_free(&m->health);
    processes_free(&m->processes);
    timer_free(m->tick);
    free(m->folder);
    free(m->ranks);
    free(m->pids);
    free(m);
}
