/* Chooses each node's interface, and judges the probes that test the choice.
 *
 * NCCL and Gloo bind only their listeners, so an interface will do if every other node can reach
 * its address. The best choice is probed alone first. If that fails, every address is probed, and
 * the choice is made again among those that all could reach. */
#pragma once

#include "base/error.h"
#include "rendezvous/control.h"

enum {
    NETWORK_PEER_LIMIT = 64,     /* a node probes this many others */
    NETWORK_WRONG_ANSWER = 4000, /* a probe's failure: something else answered */
};

/* The nodes, in rank order, outlive the network. */
struct network *network_create(const struct node_info *const *nodes, int count);
void network_destroy(struct network *network);

/* Picks the fastest network that all share, among the addresses that have not failed. */
int network_choose(struct network *network, struct error *error);
int network_interface(const struct network *network, int node);

/* Forgets all failures, and has the next probes try every address. */
void network_widen(struct network *network);
/* What `node` should probe. The caller frees the array. */
struct probe_target *network_targets(const struct network *network, int node, int *count);
void network_record_failure(struct network *network, int from, const struct probe_target *target);
/* After network_choose has failed: the node that is most likely at fault. */
int network_suspect(const struct network *network);
bool network_has_failures(const struct network *network);

/* Whether an NCCL_SOCKET_IFNAME value lets NCCL use this interface. */
bool network_nccl_selects(const char *setting, const char *interface);
