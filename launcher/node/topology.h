/* This machine's cores and memory, as far as binding needs them. */
#pragma once

#include <hwloc.h>

/* Loaded by the first call and kept. NULL if hwloc cannot read it. */
hwloc_topology_t topology_get(void);
/* The NUMA node of a PCI device, given as nvidia-smi writes it; -1 if unknown. */
int topology_pci_numa_node(const char *bus_id);
