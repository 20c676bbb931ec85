#include "tests/unit/unit.h"

#include <errno.h>
#include <stdlib.h>

#include "launcher/core/network.h"

enum { MOST_NODES = 200 };

struct cluster {
    struct arena arena;
    struct node_info nodes[MOST_NODES];
    const struct node_info *pointers[MOST_NODES];
    int count;
    struct network *network;
    struct error error;
};

/* Each interface is NAME,ADDRESS,PREFIX,MBPS. Names that start with "vpn" are last resorts. */
static void add_node(struct cluster *cluster, const char *description)
{
    struct node_info *node = &cluster->nodes[cluster->count];
    struct strv words = {0};
    strv_split(&words, description, " ,");
    node->name = arena_printf(&cluster->arena, "n%d", cluster->count);
    node->machine.bytes[0] = (uint8_t)cluster->count;
    node->interfaces = arena_array(&cluster->arena, words.count, sizeof *node->interfaces);
    for (char **word = words.items; word && *word; word += 4) {
        struct interface *interface = &node->interfaces[node->interface_count++];
        assert_true(address_parse(word[1], &interface->address));
        interface->name = arena_strdup(&cluster->arena, word[0]);
        interface->prefix_bits =
            (int)strtol(word[2], NULL, 10) + (address_is_ipv4(interface->address) ? 96 : 0);
        interface->speed_mbps = (int)strtol(word[3], NULL, 10);
        interface->is_last_resort = text_starts_with(word[0], "vpn");
        interface->is_eligible = true;
    }
    cluster->pointers[cluster->count++] = node;
    strv_free(&words);
}

/* The chosen names, or the error. */
static const char *choose(struct cluster *cluster)
{
    if (!cluster->network)
        cluster->network = network_create(cluster->pointers, cluster->count);
    if (network_choose(cluster->network, &cluster->error) < 0)
        return cluster->error.text;
    const char *names = "";
    for (int i = 0; i < cluster->count; i++)
        names =
            arena_printf(&cluster->arena, "%s%s%s", names, i ? " " : "",
                         cluster->nodes[i].interfaces[network_interface(cluster->network, i)].name);
    return names;
}

static void cluster_free(struct cluster *cluster)
{
    network_destroy(cluster->network);
    arena_free(&cluster->arena);
}

static void expect(const char *first, const char *second, const char *third, const char *names)
{
    struct cluster cluster = {0};
    add_node(&cluster, first);
    add_node(&cluster, second);
    add_node(&cluster, third);
    assert_contains(choose(&cluster), names);
    cluster_free(&cluster);
}

TEST(the_fastest_network_that_all_share_wins)
{
    expect("mgmt,10.0.0.1,24,1000 fast,10.1.0.1,24,25000 ib0,10.2.0.1,24,200000",
           "eno1,10.0.0.2,24,1000 ib0,10.2.0.2,24,200000 bond0,10.1.0.2,24,25000",
           "eth0,10.0.0.3,24,1000 eth1,10.1.0.3,24,10000", "fast bond0 eth1");
}

TEST(a_network_is_as_fast_as_its_slowest_node)
{
    expect("a,10.1.0.1,24,100000 b,10.2.0.1,24,10000", "a,10.1.0.2,24,100 b,10.2.0.2,24,10000",
           "a,10.1.0.3,24,100000 b,10.2.0.3,24,10000", "b b b");
}

TEST(an_address_that_two_machines_have_is_never_chosen)
{
    expect("x,172.30.0.1,16,99999 a,10.0.0.1,24,10", "x,172.30.0.1,16,99999 a,10.0.0.2,24,10",
           "x,172.30.0.1,16,99999 a,10.0.0.3,24,10", "a a a");
}

TEST(routers_are_preferred_to_a_vpn)
{
    expect("vpn,100.64.0.1,10,10000 a,10.1.0.1,32,0", "vpn,100.64.0.2,10,10000 a,10.2.0.1,32,0",
           "vpn,100.64.0.3,10,10000 a,10.3.0.1,32,0", "a a a");
}

TEST(address_families_are_not_mixed)
{
    expect("a,10.0.0.1,24,99 b,fd00::1,64,1", "b,fd00::2,64,1", "a,10.0.0.3,24,99 b,fd00::3,64,1",
           "b b b");
    expect("a,10.0.0.1,24,1", "b,fd00::2,64,1", "a,10.0.0.3,24,1", "cannot mix");
}

TEST(failed_probes_lead_to_the_next_network_and_then_to_the_pair)
{
    struct cluster cluster = {0};
    add_node(&cluster, "fast,10.1.0.1,24,100 slow,10.2.0.1,24,1");
    add_node(&cluster, "fast,10.1.0.2,24,100 slow,10.2.0.2,24,1");
    assert_string_equal(choose(&cluster), "fast fast");
    struct probe_target failed = {.node = 1, .interface = 0, .failure = ETIMEDOUT};
    network_record_failure(cluster.network, 0, &failed);
    assert_string_equal(choose(&cluster), "slow slow");
    failed.interface = 1;
    network_record_failure(cluster.network, 0, &failed);
    assert_contains(choose(&cluster), "n0 cannot reach n1 at 10.2.0.2 (slow)");
    cluster_free(&cluster);
}

TEST(in_a_large_job_every_node_probes_the_first_and_is_probed)
{
    struct cluster cluster = {0};
    int probed[MOST_NODES] = {0};
    for (int i = 0; i < MOST_NODES; i++)
        add_node(&cluster, arena_printf(&cluster.arena, "a,10.0.0.%d,24,1", i + 1));
    choose(&cluster);
    for (int node = 0; node < MOST_NODES; node++) {
        int count;
        struct probe_target *targets = network_targets(cluster.network, node, &count);
        assert_int_equal(count, NETWORK_PEER_LIMIT);
        for (int i = 0; i < count; i++) {
            assert_int_not_equal(targets[i].node, node);
            probed[targets[i].node]++;
        }
        free(targets);
    }
    assert_true(probed[0] >= MOST_NODES - 1);
    for (int node = 0; node < MOST_NODES; node++)
        assert_true(probed[node] >= NETWORK_PEER_LIMIT - 2);
    cluster_free(&cluster);
}

TEST(nccls_patterns_are_prefixes_unless_exact)
{
    assert_true(network_nccl_selects("ib,eth1", "eth10"));
    assert_false(network_nccl_selects("=ib,eth1", "eth10"));
    assert_false(network_nccl_selects("^docker,lo", "docker0"));
    assert_true(network_nccl_selects("^=docker,lo", "docker0"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fastest_network_that_all_share_wins),
        cmocka_unit_test(a_network_is_as_fast_as_its_slowest_node),
        cmocka_unit_test(an_address_that_two_machines_have_is_never_chosen),
        cmocka_unit_test(routers_are_preferred_to_a_vpn),
        cmocka_unit_test(address_families_are_not_mixed),
        cmocka_unit_test(failed_probes_lead_to_the_next_network_and_then_to_the_pair),
        cmocka_unit_test(in_a_large_job_every_node_probes_the_first_and_is_probed),
        cmocka_unit_test(nccls_patterns_are_prefixes_unless_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
