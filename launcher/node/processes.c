#include "launcher/node/processes.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

enum { FILE_LIMIT_BYTES = 65536, PROCESS_LIMIT = 4096 };

static bool read_own_file(pid_t pid, const char *name, struct buffer *text)
{
    char path[64];
    struct error unused;
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    buffer_truncate(text, 0);
    return file_read(path, FILE_LIMIT_BYTES, text, &unused) == 0;
}

static const char *field(const struct buffer *status, const char *label)
{
    const char *at = strstr(buffer_text(status), label);
    return at ? at + strlen(label) : "";
}

/* From `status`, since `stat` takes a lock that a stuck process may hold. */
static bool sample(struct process_sample *process, struct buffer *scratch)
{
    if (!read_own_file(process->pid, "status", scratch))
        return false;
    const char *name = field(scratch, "Name:\t");
    char state = *field(scratch, "\nState:\t");
    snprintf(process->name, sizeof process->name, "%.*s", (int)strcspn(name, "\n"), name);
    process->state = state == 'T' || state == 't' ? RANK_STOPPED
                     : state == 'D'               ? RANK_IN_KERNEL
                                                  : RANK_RUNNING;
    process->switches = strtoll(field(scratch, "\nvoluntary_ctxt_switches:"), NULL, 10);
    return true;
}

static int by_pid(const void *left, const void *right)
{
    const struct process_sample *a = left, *b = right;
    return a->pid - b->pid;
}

const struct process_sample *processes_find(const struct processes *processes, pid_t pid)
{
    return processes->count ? bsearch(&(struct process_sample){.pid = pid}, processes->items,
                                      processes->count, sizeof *processes->items, by_pid)
                            : NULL;
}

void processes_update(struct processes *processes, const pid_t *leaders, int leader_count,
                      int64_t elapsed_ms)
{
    struct buffer found = {0}, scratch = {0};
    size_t count = 0;
    DIR *proc = opendir("/proc");
    for (const struct dirent *entry; proc && count < PROCESS_LIMIT && (entry = readdir(proc));) {
        struct process_sample process = {.pid = (pid_t)strtol(entry->d_name, NULL, 10)};
        pid_t session = process.pid > 0 ? getsid(process.pid) : 0;
        while (process.owner < leader_count && leaders[process.owner] != session)
            process.owner++;
        if (session <= 0 || process.owner == leader_count || !sample(&process, &scratch))
            continue;
        const struct process_sample *before = processes_find(processes, process.pid);
        if (before && before->state == process.state && before->switches == process.switches)
            process.unchanged_ms = before->unchanged_ms + elapsed_ms;
        buffer_add(&found, &process, sizeof process);
        count++;
    }
    if (proc)
        closedir(proc);
    buffer_free(&scratch);
    processes_free(processes);
    *processes = (struct processes){(void *)found.data, count};
    if (count)
        qsort(processes->items, count, sizeof *processes->items, by_pid);
}

const struct process_sample *processes_most_stuck(const struct processes *processes, int owner)
{
    const struct process_sample *worst = NULL;
    for (size_t i = 0; i < processes->count; i++) {
        const struct process_sample *process = &processes->items[i];
        if (process->owner == owner && process->state != RANK_RUNNING &&
            process->unchanged_ms > (worst ? worst->unchanged_ms : 0))
            worst = process;
    }
    return worst;
}

const char *processes_describe(const struct process_sample *process, struct arena *arena)
{
    struct buffer call = {0};
    bool has_call = process->state == RANK_IN_KERNEL &&
                    read_own_file(process->pid, "wchan", &call) && call.length > 1;
    const char *text = arena_printf(arena, "process %d (%s)%s%s", process->pid, process->name,
                                    has_call ? ", in " : "", has_call ? call.data : "");
    buffer_free(&call);
    return text;
}

void processes_free(struct processes *processes)
{
    free(processes->items);
    *processes = (struct processes){0};
}
