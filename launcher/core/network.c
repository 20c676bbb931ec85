#include "launcher/core/network.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct path {
    bool is_candidate;
    int failure; /* the first probe's that failed */
    int failed_from;
    int failed_count;
};

struct network {
    const struct node_info *const *nodes;
    int count;
    struct arena arena;
    struct path **paths; /* [node][interface] */
    int *chosen;
    int *troubles; /* failed probes, from each node or to it */
    bool is_one_machine, is_wide, has_failures;
};

/* What an interface, or the weakest of a set of them, is worth. Earlier fields count first. */
struct merit {
    bool is_proper; /* not a last resort */
    bool is_shared;
    int speed_mbps;
    bool is_private;
};

struct owned_address {
    struct address address;
    int node, interface;
};

/* An address that two machines both have, like docker0's, leads each of them to itself. */
static void rule_out_ambiguous(struct network *network)
{
    size_t total = 0, count = 0;
    for (int node = 0; node < network->count; node++)
        total += (size_t)network->nodes[node]->interface_count;
    struct owned_address *all = xcalloc(total, sizeof *all);
    for (int node = 0; node < network->count; node++)
        for (int i = 0; i < network->nodes[node]->interface_count; i++)
            all[count++] =
                (struct owned_address){network->nodes[node]->interfaces[i].address, node, i};
    qsort(all, count, sizeof *all, address_compare);
    for (size_t first = 0, end; first < count; first = end) {
        bool ambiguous = false;
        for (end = first; end < count && address_compare(&all[first], &all[end]) == 0; end++)
            ambiguous |= !token_equal(network->nodes[all[first].node]->machine,
                                      network->nodes[all[end].node]->machine);
        for (size_t i = first; i < end && ambiguous; i++)
            network->paths[all[i].node][all[i].interface].is_candidate = false;
    }
    free(all);
}

struct network *network_create(const struct node_info *const *nodes, int count)
{
    struct network *network = xcalloc(1, sizeof *network);
    *network = (struct network){.nodes = nodes, .count = count, .is_one_machine = true};
    network->paths = arena_array(&network->arena, (size_t)count, sizeof *network->paths);
    network->chosen = arena_array(&network->arena, (size_t)count, sizeof *network->chosen);
    network->troubles = arena_array(&network->arena, (size_t)count, sizeof *network->troubles);
    for (int node = 0; node < count; node++)
        network->is_one_machine &= token_equal(nodes[node]->machine, nodes[0]->machine);
    for (int node = 0; node < count; node++) {
        network->paths[node] =
            arena_array(&network->arena, (size_t)nodes[node]->interface_count, sizeof(struct path));
        for (int i = 0; i < nodes[node]->interface_count; i++) {
            const struct interface *interface = &nodes[node]->interfaces[i];
            network->paths[node][i].is_candidate =
                network->is_one_machine
                    ? address_equal(interface->address, ADDRESS_LOOPBACK)
                    : interface->is_eligible && !address_is_loopback(interface->address);
        }
    }
    rule_out_ambiguous(network);
    return network;
}

void network_destroy(struct network *network)
{
    if (network)
        arena_free(&network->arena);
    free(network);
}

static bool is_better(struct merit a, struct merit b)
{
    if (a.is_proper != b.is_proper)
        return a.is_proper;
    if (a.is_shared != b.is_shared)
        return a.is_shared;
    if (a.speed_mbps != b.speed_mbps)
        return a.speed_mbps > b.speed_mbps;
    return a.is_private && !b.is_private;
}

static struct merit weakest(struct merit a, struct merit b)
{
    return (struct merit){a.is_proper && b.is_proper, a.is_shared && b.is_shared,
                          a.speed_mbps < b.speed_mbps ? a.speed_mbps : b.speed_mbps,
                          a.is_private && b.is_private};
}

static bool is_usable(const struct network *network, int node, int interface)
{
    const struct path *path = &network->paths[node][interface];
    return path->is_candidate && !path->failure;
}

static bool has_usable(const struct network *network, int node)
{
    for (int i = 0; i < network->nodes[node]->interface_count; i++)
        if (is_usable(network, node, i))
            return true;
    return false;
}

/* A node's best company for the first node's `seed`: on its subnet, or else through a router. */
static int best_match(const struct network *network, int node, const struct interface *seed,
                      struct merit *best)
{
    int found = -1;
    for (int i = 0; i < network->nodes[node]->interface_count; i++) {
        const struct interface *own = &network->nodes[node]->interfaces[i];
        if (!is_usable(network, node, i) || (node == 0 && own != seed) ||
            address_is_ipv4(own->address) != address_is_ipv4(seed->address))
            continue;
        struct merit merit = {
            .is_proper = !own->is_last_resort,
            .is_shared = address_same_network(own->address, seed->address, seed->prefix_bits),
            .speed_mbps = own->speed_mbps,
            .is_private = address_is_private(own->address),
        };
        /* Beside a VPN's seed, only the VPN makes sense. */
        if (seed->is_last_resort && merit.is_shared)
            merit.is_proper = true;
        if (found < 0 || is_better(merit, *best)) {
            found = i;
            *best = merit;
        }
    }
    return found;
}

static bool plan_around(const struct network *network, const struct interface *seed, int *plan,
                        struct merit *merit)
{
    *merit = (struct merit){!seed->is_last_resort, true, INT_MAX, true};
    for (int node = 0; node < network->count; node++) {
        struct merit own = {0};
        if ((plan[node] = best_match(network, node, seed, &own)) < 0)
            return false;
        *merit = weakest(*merit, own);
    }
    return true;
}

static void describe_paths(const struct network *network, int node, struct buffer *text)
{
    const struct node_info *info = network->nodes[node];
    for (int i = 0; i < info->interface_count; i++) {
        const struct path *path = &network->paths[node][i];
        if (!path->failure)
            continue;
        buffer_printf(text, "%s cannot reach %s at %s (%s), port %d: %s",
                      network->nodes[path->failed_from]->name, info->name,
                      address_format(info->interfaces[i].address).text, info->interfaces[i].name,
                      info->port,
                      path->failure == NETWORK_WRONG_ANSWER ? "another machine answers there"
                                                            : strerror(path->failure));
        if (path->failed_count > 1)
            buffer_printf(text, " (nor can %d more)", path->failed_count - 1);
        buffer_add_text(text, "\n");
    }
}

static int explain(const struct network *network, struct error *error)
{
    struct buffer text = {0};
    for (int node = 0; node < network->count && text.length < sizeof error->text / 2; node++) {
        if (has_usable(network, node))
            continue;
        size_t before = text.length;
        describe_paths(network, node, &text);
        if (text.length == before)
            buffer_printf(&text, "%s has no interface with an address that others could use\n",
                          network->nodes[node]->name);
    }
    if (text.length)
        error_write(error,
                    "%sRanks connect to each other on any TCP port: check the firewall, the "
                    "routes and any iface= or NCCL_SOCKET_IFNAME setting.",
                    text.data);
    else
        error_write(error, "some nodes have only IPv4 and some only IPv6; ranks cannot mix them");
    buffer_free(&text);
    return -1;
}

int network_choose(struct network *network, struct error *error)
{
    int *plan = xcalloc((size_t)network->count, sizeof *plan);
    struct merit best = {0}, merit;
    bool found = false;
    for (int i = 0; i < network->nodes[0]->interface_count; i++) {
        if (plan_around(network, &network->nodes[0]->interfaces[i], plan, &merit) &&
            (!found || is_better(merit, best))) {
            memcpy(network->chosen, plan, (size_t)network->count * sizeof *plan);
            best = merit;
            found = true;
        }
    }
    free(plan);
    return found ? 0 : explain(network, error);
}

int network_interface(const struct network *network, int node)
{
    return network->chosen[node];
}

void network_widen(struct network *network)
{
    for (int node = 0; node < network->count; node++)
        for (int i = 0; i < network->nodes[node]->interface_count; i++)
            network->paths[node][i] =
                (struct path){.is_candidate = network->paths[node][i].is_candidate};
    network->is_wide = true;
    network->has_failures = false;
}

/* In a large job: the first node, which holds the store, and others spread round the ring. */
static int nth_peer(const struct network *network, int node, int n)
{
    int others = network->count - 1;
    if (others <= NETWORK_PEER_LIMIT)
        return (node + 1 + n) % network->count;
    if (n == NETWORK_PEER_LIMIT - 1 && node != 0)
        return 0;
    return (node + 1 + n * others / NETWORK_PEER_LIMIT) % network->count;
}

struct probe_target *network_targets(const struct network *network, int node, int *count)
{
    struct buffer targets = {0};
    for (int n = 0; n < network->count - 1 && n < NETWORK_PEER_LIMIT; n++) {
        int peer = nth_peer(network, node, n);
        const struct node_info *info = network->nodes[peer];
        for (int i = 0; i < info->interface_count; i++) {
            struct probe_target target = {peer,       i,           info->interfaces[i].address,
                                          info->port, info->token, 0};
            if (network->is_wide ? is_usable(network, peer, i) : i == network->chosen[peer])
                buffer_add(&targets, &target, sizeof target);
        }
    }
    *count = (int)(targets.length / sizeof(struct probe_target));
    return (void *)targets.data;
}

void network_record_failure(struct network *network, int from, const struct probe_target *target)
{
    if (target->node >= network->count ||
        target->interface >= network->nodes[target->node]->interface_count || !target->failure)
        return;
    struct path *path = &network->paths[target->node][target->interface];
    if (path->failed_count++ == 0 || from < path->failed_from) {
        path->failure = target->failure;
        path->failed_from = from;
    }
    network->troubles[from]++;
    network->troubles[target->node]++;
    network->has_failures = true;
}

int network_suspect(const struct network *network)
{
    int suspect = 0, most = -1;
    for (int node = 0; node < network->count; node++) {
        int troubles = network->troubles[node] + !has_usable(network, node);
        if (troubles >= most) {
            suspect = node;
            most = troubles;
        }
    }
    return suspect;
}

bool network_has_failures(const struct network *network)
{
    return network->has_failures;
}

bool network_nccl_selects(const char *setting, const char *interface)
{
    bool excludes = *setting == '^';
    setting += excludes;
    bool exact = *setting == '=';
    struct strv names = {0};
    strv_split(&names, setting + exact, ",");
    bool listed = false;
    for (size_t i = 0; i < names.count; i++) {
        names.items[i][strcspn(names.items[i], ":")] = '\0'; /* NCCL reads a port there */
        listed |= exact ? strcmp(interface, names.items[i]) == 0
                        : text_starts_with(interface, names.items[i]);
    }
    strv_free(&names);
    return listed != excludes;
}
