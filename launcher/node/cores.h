/* Shares a machine's cores out among ranks. It only computes, so any topology will do. */
#pragma once

#include <hwloc.h>

enum cores_mode {
    /* Every allowed core goes to exactly one rank, to one near it where possible. */
    CORES_SHARE_OUT,
    /* torchrun's, which leave cores unused and leave a rank with no GPU unbound. */
    CORES_NODE,
    CORES_SOCKET,
    CORES_EXCLUSIVE,
    CORES_CORE_COMPLEX,
};

struct cores_request {
    hwloc_topology_t topology;
    hwloc_const_cpuset_t allowed;
    enum cores_mode mode;
    int rank_count;
    const hwloc_obj_t *near; /* for each rank, its GPU's NUMA node or NULL */
};

/* Fills an empty set for each rank with some of `allowed`; with all of it for an unbound rank. */
void cores_assign(const struct cores_request *request, hwloc_cpuset_t *sets);
/* The physical cores that the set touches. */
int cores_count(hwloc_topology_t topology, hwloc_const_cpuset_t set);
