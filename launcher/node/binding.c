#include "launcher/node/binding.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/node/cores.h"
#include "launcher/node/topology.h"

static const char *const mode_names[] = {
    [CORES_NODE] = "node",
    [CORES_SOCKET] = "socket",
    [CORES_EXCLUSIVE] = "exclusive",
    [CORES_CORE_COMPLEX] = "core-complex",
};

struct binding {
    int rank_count;
    hwloc_cpuset_t *cpus; /* NULL when nothing is to be bound */
    hwloc_obj_t *near;
    bool prefers_near_memory;
};

static enum cores_mode find_mode(const char *name)
{
    for (size_t mode = CORES_NODE; name && mode < COUNT_OF(mode_names); mode++)
        if (strcmp(name, mode_names[mode]) == 0)
            return (enum cores_mode)mode;
    return CORES_SHARE_OUT;
}

bool binding_mode_is_known(const char *mode)
{
    return strcmp(mode, "none") == 0 || find_mode(mode) != CORES_SHARE_OUT;
}

static hwloc_obj_t find_node(hwloc_topology_t topology, const struct gpu *gpu)
{
    /* Linux reports no node for a device on a machine that has just one. */
    if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) == 1)
        return hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, 0);
    int node = topology_pci_numa_node(gpu->bus_id);
    return node < 0 ? NULL : hwloc_get_numanode_obj_by_os_index(topology, (unsigned)node);
}

/* The caller frees it. */
static hwloc_cpuset_t read_allowed(hwloc_topology_t topology)
{
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (hwloc_get_cpubind(topology, allowed, HWLOC_CPUBIND_THREAD) < 0)
        hwloc_bitmap_copy(allowed, hwloc_topology_get_allowed_cpuset(topology));
    return allowed;
}

/* A policy that we were started with, as by numactl, is the user's choice. */
static bool may_prefer_memory(hwloc_topology_t topology)
{
    hwloc_nodeset_t nodes = hwloc_bitmap_alloc();
    hwloc_membind_policy_t policy;
    int result =
        hwloc_get_membind(topology, nodes, &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
    hwloc_bitmap_free(nodes);
    return result == 0 && policy == HWLOC_MEMBIND_FIRSTTOUCH;
}

static void plan(struct binding *binding, hwloc_topology_t topology, const struct gpu_list *gpus,
                 enum cores_mode mode)
{
    size_t count = (size_t)binding->rank_count;
    binding->cpus = xcalloc(count, sizeof *binding->cpus);
    binding->near = xcalloc(count, sizeof *binding->near);
    for (size_t rank = 0; rank < count; rank++) {
        binding->cpus[rank] = hwloc_bitmap_alloc();
        if (gpus && rank < gpus->count)
            binding->near[rank] = find_node(topology, &gpus->items[rank]);
    }
    hwloc_cpuset_t allowed = read_allowed(topology);
    cores_assign(
        &(struct cores_request){topology, allowed, mode, binding->rank_count, binding->near},
        binding->cpus);
    hwloc_bitmap_free(allowed);
    binding->prefers_near_memory = may_prefer_memory(topology);
}

struct binding *binding_plan(int rank_count, const struct gpu_list *gpus, const char *mode)
{
    struct binding *binding = xcalloc(1, sizeof *binding);
    binding->rank_count = rank_count;
    bool has_choice = rank_count > 1 || (rank_count == 1 && gpus && gpus->count);
    if (has_choice && !(mode && strcmp(mode, "none") == 0) && topology_get())
        plan(binding, topology_get(), gpus, find_mode(mode));
    return binding;
}

void binding_destroy(struct binding *binding)
{
    if (!binding)
        return;
    for (int rank = 0; binding->cpus && rank < binding->rank_count; rank++)
        hwloc_bitmap_free(binding->cpus[rank]);
    free(binding->cpus);
    free(binding->near);
    free(binding);
}

/* Failures are ignored: a container may forbid these calls, and an unbound rank is only slower. */
void binding_apply(const struct binding *binding, int local_rank)
{
    if (!binding || !binding->cpus)
        return;
    hwloc_set_cpubind(topology_get(), binding->cpus[local_rank], HWLOC_CPUBIND_THREAD);
    /* Without HWLOC_MEMBIND_STRICT, a full node spills over to the others. */
    hwloc_obj_t node = binding->near[local_rank];
    if (node && binding->prefers_near_memory)
        hwloc_set_membind(topology_get(), node->nodeset, HWLOC_MEMBIND_BIND,
                          HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
}

int binding_core_count(const struct binding *binding, int local_rank)
{
    hwloc_topology_t topology = binding ? topology_get() : NULL;
    if (!topology)
        return 1;
    hwloc_cpuset_t cpus =
        binding->cpus ? hwloc_bitmap_dup(binding->cpus[local_rank]) : read_allowed(topology);
    int sharers = 1;
    for (int rank = 0; rank < binding->rank_count; rank++)
        sharers += rank != local_rank &&
                   (!binding->cpus || hwloc_bitmap_intersects(cpus, binding->cpus[rank]));
    int count = cores_count(topology, cpus) / sharers;
    hwloc_bitmap_free(cpus);
    return count ? count : 1;
}
