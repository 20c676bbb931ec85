#include "launcher/agent/descendants.h"

#include <ctype.h>
#include <dirent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { STAT_LIMIT_BYTES = 4096, KILL_DEADLINE_MS = 10000, KILL_POLL_US = 2000 };

void descendants_adopt_orphans(void)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

static bool has_children(void)
{
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* The line is "PID (NAME) STATE PARENT GROUP ...", and NAME may hold anything. */
static bool read_child(const char *pid, struct buffer *scratch, struct descendant *child)
{
    char path[300];
    struct error unused;
    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    buffer_truncate(scratch, 0);
    if (file_read(path, STAT_LIMIT_BYTES, scratch, &unused) < 0)
        return false;
    char *open = strchr(scratch->data, '('), *close = strrchr(scratch->data, ')'), *next;
    if (!open || !close || strlen(close) < 4 || strtol(close + 4, &next, 10) != getpid())
        return false;
    *child = (struct descendant){.pid = (pid_t)strtol(pid, NULL, 10),
                                 .group = (pid_t)strtol(next, NULL, 10)};
    snprintf(child->name, sizeof child->name, "%.*s", (int)(close - open - 1), open + 1);
    return true;
}

struct descendant *descendants_list(size_t *count)
{
    struct buffer found = {0}, scratch = {0};
    DIR *proc = has_children() ? opendir("/proc") : NULL;
    for (const struct dirent *entry; proc && (entry = readdir(proc));) {
        struct descendant child;
        if (isdigit((unsigned char)entry->d_name[0]) && read_child(entry->d_name, &scratch, &child))
            buffer_add(&found, &child, sizeof child);
    }
    if (proc)
        closedir(proc);
    buffer_free(&scratch);
    *count = found.length / sizeof(struct descendant);
    return (void *)found.data;
}

void descendants_signal(const struct descendant *child, int signal)
{
    /* A group that we did not make, such as ours, has members that are not ours to end. */
    bool is_own_group = child->group > 1 && getsid(child->pid) != getsid(0);
    kill(is_own_group ? -child->group : child->pid, signal);
}

void descendants_kill_all(void)
{
    int64_t deadline_ms = clock_now_ms() + KILL_DEADLINE_MS;
    for (;;) {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            ;
        size_t count;
        struct descendant *children = descendants_list(&count);
        for (size_t i = 0; i < count; i++)
            descendants_signal(&children[i], SIGKILL);
        free(children);
        if (!has_children() || clock_now_ms() >= deadline_ms)
            return;
        usleep(KILL_POLL_US);
    }
}
