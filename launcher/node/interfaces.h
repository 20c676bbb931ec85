/* This node's network, as the coordinator needs to know it. */
#pragma once

#include "base/error.h"
#include "rendezvous/control.h"

/* Fills in the interfaces, the machine's token and `has_rdma`. */
int interfaces_discover(struct node_info *info, struct arena *arena, struct error *error);
/* Leaves eligible only what this value of NCCL_SOCKET_IFNAME selects. If that is nothing, changes
 * nothing and fails, listing what there is. */
int interfaces_restrict(struct node_info *info, const char *setting, struct error *error);
bool interfaces_have(const struct node_info *info, struct address address);
