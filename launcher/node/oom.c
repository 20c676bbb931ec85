#include "launcher/node/oom.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/strv.h"

#define COUNTER "oom_kill "

enum { FILE_LIMIT_BYTES = 1 << 20 };

static void read_lines(const char *folder, const char *name, struct strv *lines)
{
    char *path = xasprintf("%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    if (file_read(path, FILE_LIMIT_BYTES, &text, &ignored) == 0)
        strv_split(lines, text.data, "\n");
    buffer_free(&text);
    free(path);
}

static int64_t read_counter(const char *folder, const char *name)
{
    struct strv lines = {0};
    read_lines(folder, name, &lines);
    int64_t count = -1;
    for (size_t i = 0; i < lines.count; i++)
        if (text_starts_with(lines.items[i], COUNTER))
            count = strtoll(lines.items[i] + strlen(COUNTER), NULL, 10);
    strv_free(&lines);
    return count;
}

/* The nearest group that has the file counts for us. Ours lacks it where v2's memory controller is
 * not enabled that far down, and where a container has its own group mounted as the root. */
static int64_t read_nearest(const char *root, const char *mount, char *group, const char *name)
{
    for (;;) {
        char *folder = xasprintf("%s%s%s", root, mount, group), *slash = strrchr(group, '/');
        int64_t count = read_counter(folder, name);
        free(folder);
        if (count >= 0 || !slash)
            return count;
        *slash = '\0';
    }
}

int64_t oom_kill_count_under(const char *root)
{
    struct strv lines = {0};
    read_lines(root, "proc/self/cgroup", &lines);
    char *v1_group = NULL, *v2_group = NULL;
    for (size_t i = 0; i < lines.count; i++) {
        char *rest = lines.items[i]; /* ID:CONTROLLER,...:GROUP */
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && strstr(controllers, "memory"))
            v1_group = rest;
        else if (rest && !*controllers)
            v2_group = rest;
    }
    int64_t count = -1;
    if (v1_group)
        count = read_nearest(root, "/sys/fs/cgroup/memory", v1_group, "memory.oom_control");
    else if (v2_group)
        count = read_nearest(root, "/sys/fs/cgroup", v2_group, "memory.events");
    strv_free(&lines);
    /* v2's root group has no such file: it is the whole machine. */
    return count >= 0 ? count : read_counter(root, "proc/vmstat");
}

int64_t oom_kill_count(void)
{
    return oom_kill_count_under("");
}
