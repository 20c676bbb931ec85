#include "launcher/node/cores.h"

#include <stdbool.h>
#include <stdlib.h>

#include "base/alloc.h"

enum { NOBODY = -1 };

struct core {
    hwloc_const_cpuset_t cpus;
    int owner;
};

/* The allowed cores, neighbours side by side. */
struct pool {
    const struct cores_request *request;
    struct core *cores;
    int core_count;
    int *owned; /* how many each rank has */
};

/* A rank's place among the ranks whose GPUs hang on the same NUMA node. */
struct place {
    int position, count;
};

static hwloc_obj_t next_core(hwloc_topology_t topology, hwloc_const_cpuset_t set, hwloc_obj_t last)
{
    /* Some virtual machines describe no cores, only CPUs. */
    int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    return hwloc_get_next_obj_covering_cpuset_by_depth(topology, set, depth, last);
}

int cores_count(hwloc_topology_t topology, hwloc_const_cpuset_t set)
{
    int count = 0;
    for (hwloc_obj_t core = NULL; (core = next_core(topology, set, core));)
        count++;
    return count;
}

static struct place place_of(const struct cores_request *request, int rank)
{
    struct place place = {.count = 1};
    for (int other = 0; other < request->rank_count; other++) {
        bool is_neighbour = other != rank && request->near[other] == request->near[rank];
        place.count += is_neighbour;
        place.position += is_neighbour && other < rank;
    }
    return place;
}

static void give(struct pool *pool, struct core *core, int rank)
{
    if (core->owner != NOBODY)
        pool->owned[core->owner]--;
    core->owner = rank;
    pool->owned[rank]++;
}

static bool is_free_in(const struct core *core, hwloc_const_cpuset_t area)
{
    return core->owner == NOBODY && hwloc_bitmap_intersects(core->cpus, area);
}

static int count_free(const struct pool *pool, hwloc_const_cpuset_t area)
{
    int count = 0;
    for (int i = 0; i < pool->core_count; i++)
        count += is_free_in(&pool->cores[i], area);
    return count;
}

static void take_free(struct pool *pool, hwloc_const_cpuset_t area, int rank, int count)
{
    for (int i = 0; i < pool->core_count && count > 0; i++) {
        if (is_free_in(&pool->cores[i], area)) {
            give(pool, &pool->cores[i], rank);
            count--;
        }
    }
}

/* Splits the area's free cores evenly among the ranks that are near `node`. */
static void split(struct pool *pool, hwloc_obj_t node, hwloc_const_cpuset_t area)
{
    const struct cores_request *request = pool->request;
    int total = count_free(pool, area);
    for (int rank = 0; rank < request->rank_count; rank++) {
        if (request->near[rank] != node)
            continue;
        struct place at = place_of(request, rank);
        /* Spreading the remainder keeps a rank from straddling two sockets. */
        int count = request->mode == CORES_EXCLUSIVE
                        ? total / at.count + (at.position < total % at.count)
                        : total * (at.position + 1) / at.count - total * at.position / at.count;
        take_free(pool, area, rank, count);
    }
}

static void take_near_cores(struct pool *pool)
{
    const struct cores_request *request = pool->request;
    for (int rank = 0; rank < request->rank_count; rank++)
        if (request->near[rank])
            split(pool, request->near[rank], request->near[rank]->cpuset);
}

/* The first rank with the fewest cores, or with the most if `sign` is -1. */
static int find_poorest(const int *owned, int rank_count, int sign)
{
    int found = 0;
    for (int rank = 1; rank < rank_count; rank++)
        if (sign * owned[rank] < sign * owned[found])
            found = rank;
    return found;
}

static hwloc_const_cpuset_t socket_of(const struct cores_request *request, hwloc_obj_t node)
{
    hwloc_obj_t socket = hwloc_get_ancestor_obj_by_type(request->topology, HWLOC_OBJ_PACKAGE, node);
    return socket ? socket->cpuset : node->cpuset;
}

/* Cores that are near no rank's GPU go to the ranks that have the fewest, from their own socket
 * first. */
static void hand_out_rest(struct pool *pool)
{
    const struct cores_request *request = pool->request;
    int *due = xcalloc((size_t)request->rank_count, sizeof *due);
    for (int rank = 0; rank < request->rank_count; rank++)
        due[rank] = pool->owned[rank];
    for (int left = count_free(pool, request->allowed); left; left--)
        due[find_poorest(due, request->rank_count, 1)]++;
    for (int rank = 0; rank < request->rank_count; rank++)
        if (request->near[rank])
            take_free(pool, socket_of(request, request->near[rank]), rank,
                      due[rank] - pool->owned[rank]);
    for (int rank = 0; rank < request->rank_count; rank++)
        take_free(pool, request->allowed, rank, due[rank] - pool->owned[rank]);
    free(due);
}

/* The slowest rank sets the job's pace, so far cores are better than too few: a lopsided cpuset
 * must still leave each rank half of an even share. */
static void feed_the_starved(struct pool *pool)
{
    int rank_count = pool->request->rank_count;
    int least = (pool->core_count / rank_count + 1) / 2;
    for (int poorest; pool->owned[poorest = find_poorest(pool->owned, rank_count, 1)] < least;) {
        int richest = find_poorest(pool->owned, rank_count, -1), last = pool->core_count - 1;
        while (pool->cores[last].owner != richest)
            last--;
        give(pool, &pool->cores[last], poorest);
    }
}

static bool has_any_gpu(const struct cores_request *request)
{
    for (int rank = 0; rank < request->rank_count; rank++)
        if (request->near[rank])
            return true;
    return false;
}

static void share_out(struct pool *pool)
{
    const struct cores_request *request = pool->request;
    if (request->rank_count > pool->core_count)
        return; /* the kernel balances such ranks better than any fixed choice */
    if (!has_any_gpu(request))
        split(pool, NULL, request->allowed);
    take_near_cores(pool);
    hand_out_rest(pool);
    feed_the_starved(pool);
}

static void assign_own_cores(const struct cores_request *request, hwloc_cpuset_t *sets)
{
    size_t limit = (size_t)cores_count(request->topology, request->allowed) + 1;
    struct pool pool = {.request = request,
                        .cores = xcalloc(limit, sizeof *pool.cores),
                        .owned = xcalloc((size_t)request->rank_count, sizeof *pool.owned)};
    for (hwloc_obj_t core = NULL; (core = next_core(request->topology, request->allowed, core));)
        pool.cores[pool.core_count++] = (struct core){core->cpuset, NOBODY};
    if (request->mode == CORES_EXCLUSIVE)
        take_near_cores(&pool);
    else
        share_out(&pool);
    for (const struct core *core = pool.cores; core < pool.cores + pool.core_count; core++)
        if (core->owner != NOBODY)
            hwloc_bitmap_or(sets[core->owner], sets[core->owner], core->cpus);
    free(pool.cores);
    free(pool.owned);
}

static int compare_largest_first(const void *left, const void *right)
{
    hwloc_const_cpuset_t a = *(const hwloc_cpuset_t *)left, b = *(const hwloc_cpuset_t *)right;
    int by_size = hwloc_bitmap_weight(b) - hwloc_bitmap_weight(a);
    return by_size ? by_size : hwloc_bitmap_compare_first(a, b);
}

/* Narrows the node's CPUs in `set` to those of one L3 cache. A node's ranks take turns. */
static void choose_complex(const struct cores_request *request, int rank, hwloc_cpuset_t set)
{
    hwloc_bitmap_and(set, set, request->allowed);
    hwloc_cpuset_t *complexes = xcalloc((size_t)hwloc_bitmap_weight(set) + 1, sizeof *complexes);
    size_t count = 0;
    for (hwloc_obj_t cache = NULL; (cache = hwloc_get_next_obj_covering_cpuset_by_type(
                                        request->topology, set, HWLOC_OBJ_L3CACHE, cache));) {
        complexes[count] = hwloc_bitmap_alloc();
        hwloc_bitmap_and(complexes[count++], set, cache->cpuset);
    }
    qsort(complexes, count, sizeof *complexes, compare_largest_first);
    if (count)
        hwloc_bitmap_copy(set, complexes[(size_t)place_of(request, rank).position % count]);
    while (count)
        hwloc_bitmap_free(complexes[--count]);
    free(complexes);
}

static void assign_area(const struct cores_request *request, int rank, hwloc_cpuset_t set)
{
    hwloc_obj_t node = request->near[rank];
    if (!node)
        return;
    hwloc_bitmap_copy(set, request->mode == CORES_SOCKET ? socket_of(request, node) : node->cpuset);
    if (request->mode == CORES_CORE_COMPLEX)
        choose_complex(request, rank, set);
}

void cores_assign(const struct cores_request *request, hwloc_cpuset_t *sets)
{
    bool owns_cores = request->mode == CORES_SHARE_OUT || request->mode == CORES_EXCLUSIVE;
    if (owns_cores)
        assign_own_cores(request, sets);
    for (int rank = 0; rank < request->rank_count; rank++) {
        if (!owns_cores)
            assign_area(request, rank, sets[rank]);
        hwloc_bitmap_and(sets[rank], sets[rank], request->allowed);
        if (hwloc_bitmap_iszero(sets[rank]))
            hwloc_bitmap_copy(sets[rank], request->allowed);
    }
}
