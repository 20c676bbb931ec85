#include "trainer/cpu/free_memory.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/strv.h"

enum { FILE_LIMIT_BYTES = 1 << 20 };

static char *text_of(const char *folder, const char *name)
{
    char *path = xasprintf("%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    file_read(path, FILE_LIMIT_BYTES, &text, &ignored);
    free(path);
    return buffer_take(&text);
}

/* The number after `label` in a file, or `otherwise` where either is missing. */
static size_t number_in(const char *folder, const char *name, const char *label, size_t otherwise)
{
    char *text = text_of(folder, name);
    const char *at = strstr(text, label);
    if (at) {
        at += strlen(label);
        at += strspn(at, " ");
    }
    size_t number = at && isdigit((unsigned char)*at) ? strtoull(at, NULL, 10) : otherwise;
    free(text);
    return number;
}

struct cgroup_kind {
    const char *line, *mount, *limit, *used;
};

/* The least room in a group and those above it. File pages do not count: they give way. */
static size_t cgroup_room(const char *root, const struct cgroup_kind *kind, const char *group)
{
    char *folder = xasprintf("%s%s%s/", root, kind->mount, group);
    const char *top = folder + strlen(root) + strlen(kind->mount);
    size_t room = SIZE_MAX;
    for (char *slash; (slash = strrchr(folder, '/')) && slash >= top;) {
        *slash = '\0';
        size_t limit = number_in(folder, kind->limit, "", SIZE_MAX);
        size_t used = number_in(folder, "memory.stat", kind->used, 0);
        size_t left = limit > used ? limit - used : 0;
        room = left < room ? left : room;
    }
    free(folder);
    return room;
}

size_t free_memory_bytes(const char *root)
{
    static const struct cgroup_kind kinds[] = {
        {"0::", "/sys/fs/cgroup", "memory.max", "anon "},
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "},
    };
    size_t room = number_in(root, "proc/meminfo", "MemAvailable:", SIZE_MAX / 1024) * 1024;
    char *text = text_of(root, "proc/self/cgroup");
    struct strv lines = {0};
    strv_split(&lines, text, "\n");
    for (size_t i = 0; i < lines.count; i++) {
        for (const struct cgroup_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
            const char *at = strstr(lines.items[i], kind->line);
            size_t left = at ? cgroup_room(root, kind, at + strlen(kind->line)) : SIZE_MAX;
            room = left < room ? left : room;
        }
    }
    strv_free(&lines);
    free(text);
    return room;
}
