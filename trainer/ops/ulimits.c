#include "trainer/ops/ulimits.h"

#include <ctype.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/cgroup.h"

enum { OTHER_THREADS = 3, THREADS_PER_ARENA = 8, ARENA_BYTES = 64 << 20, WORK_BYTES = 256 << 20 };

static struct ulimit read_limit(int resource, const char *name, const char *label)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY)
        return (struct ulimit){0};
    int64_t used_kib = cgroup_number("/proc/self", "status", label);
    return (struct ulimit){name, limit.rlim_cur, used_kib < 0 ? 0 : (size_t)used_kib << 10};
}

static size_t room_under(struct ulimit limit)
{
    if (!limit.name)
        return SIZE_MAX;
    return limit.bytes > limit.used_bytes ? limit.bytes - limit.used_bytes : 0;
}

struct ulimit ulimit_tightest(void)
{
    struct ulimit all = read_limit(RLIMIT_AS, "ulimit -v", "VmSize:\t");
    struct ulimit data = read_limit(RLIMIT_DATA, "ulimit -d", "VmData:\t");
    return room_under(data) < room_under(all) ? data : all;
}

/* Beside the main one, which takes only what it uses. */
static int arenas_for(int threads)
{
    return threads / THREADS_PER_ARENA;
}

void ulimit_bound_arenas(int threads)
{
    if (ulimit_tightest().name)
        mallopt(M_ARENA_MAX, 1 + arenas_for(threads));
}

/* It follows `ulimit -s`. */
static size_t usual_stack_bytes(void)
{
    pthread_attr_t attributes;
    size_t bytes = 0;
    pthread_attr_init(&attributes);
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes;
}

/* A number without a unit is of KiB. */
static size_t openmp_stack_bytes(void)
{
    static const char units[] = "bkmg";
    const char *setting = getenv("OMP_STACKSIZE");
    char *end;
    size_t count = setting ? strtoul(setting, &end, 10) : 0;
    if (count == 0)
        return usual_stack_bytes();
    end += strspn(end, " ");
    const char *unit = strchr(units, *end ? tolower((unsigned char)*end) : 'k');
    return unit ? count << 10 * (unit - units) : usual_stack_bytes();
}

size_t ulimit_thread_bytes(int threads)
{
    return (threads - 1) * openmp_stack_bytes() + OTHER_THREADS * usual_stack_bytes() +
           (size_t)arenas_for(threads) * ARENA_BYTES;
}

int ulimit_spare_threads(int wanted)
{
    return ulimit_thread_bytes(wanted) + WORK_BYTES <= room_under(ulimit_tightest()) ? wanted : 1;
}
