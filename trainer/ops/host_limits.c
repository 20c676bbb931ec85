#include "trainer/ops/host_limits.h"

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

/* File pages do not count: they give way. */
static size_t room_under(const char *folder, const char *limit_file, const char *used_label)
{
    size_t limit = number_in(folder, limit_file, "", SIZE_MAX);
    size_t used = number_in(folder, "memory.stat", used_label, 0);
    return limit > used ? limit - used : 0;
}

static size_t room_in(const char *folder, bool v1)
{
    return v1 ? room_under(folder, "memory.limit_in_bytes", "total_rss ")
              : room_under(folder, "memory.max", "anon ");
}

static size_t cores_in(const char *folder, bool v1)
{
    size_t quota = number_in(folder, v1 ? "cpu.cfs_quota_us" : "cpu.max", "", 0);
    size_t period = number_in(folder, v1 ? "cpu.cfs_period_us" : "cpu.max", v1 ? "" : " ", 0);
    return quota && period ? (quota + period - 1) / period : SIZE_MAX;
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

typedef size_t limit_fn(const char *folder, bool v1);

/* The least limit of a group and those above it. */
static size_t least_upwards(const char *mount, const char *group, limit_fn *limit_in, bool v1)
{
    char *folder = xasprintf("%s%s/", mount, group);
    size_t limit = SIZE_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        limit = least(limit, limit_in(folder, v1));
    }
    free(folder);
    return limit;
}

/* A line is NUMBER:CONTROLLERS:GROUP. In v2 it names no controller. */
static size_t limit_by_line(const char *root, char *line, const char *controller,
                            limit_fn *limit_in)
{
    strsep(&line, ":");
    const char *controllers = strsep(&line, ":");
    if (!line)
        return SIZE_MAX;
    struct strv names = {0};
    strv_split(&names, controllers, ",");
    bool v1 = names.count > 0;
    char *mount = xasprintf("%s/sys/fs/cgroup/%s", root, v1 ? controller : "");
    size_t limit = !v1 || strv_contains(&names, controller)
                       ? least_upwards(mount, line, limit_in, v1)
                       : SIZE_MAX;
    free(mount);
    strv_free(&names);
    return limit;
}

static size_t cgroup_limit(const char *root, const char *controller, limit_fn *limit_in)
{
    char *text = text_of(root, "proc/self/cgroup");
    size_t limit = SIZE_MAX;
    for (char *rest = text; rest;)
        limit = least(limit, limit_by_line(root, strsep(&rest, "\n"), controller, limit_in));
    free(text);
    return limit;
}

size_t host_free_bytes(const char *root)
{
    return least(number_in(root, "proc/meminfo", "MemAvailable:", SIZE_MAX / 1024) * 1024,
                 cgroup_limit(root, "memory", room_in));
}

size_t host_quota_cores(const char *root)
{
    return cgroup_limit(root, "cpu", cores_in);
}
