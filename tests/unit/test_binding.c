#include "tests/unit/scratch.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "launcher/node/binding.h"
#include "launcher/node/cores.h"
#include "launcher/node/topology.h"

#define TWO_SOCKETS "pack:2 [numa] core:8 pu:1"
#define FOUR_NODES "pack:2 group:2 [numa] l3:2 core:2 pu:2" /* of 8 CPUs each */

enum { RANK_LIMIT = 16 };

struct machine {
    struct cores_request request;
    hwloc_cpuset_t allowed, sets[RANK_LIMIT];
    hwloc_obj_t near[RANK_LIMIT];
};

/* `nodes` has a character for each rank: its GPU's NUMA node, or '-'. */
static void assign(struct machine *machine, const char *shape, const char *allowed,
                   enum cores_mode mode, const char *nodes)
{
    hwloc_topology_t topology;
    hwloc_topology_init(&topology);
    assert_int_equal(hwloc_topology_set_synthetic(topology, shape), 0);
    assert_int_equal(hwloc_topology_load(topology), 0);
    machine->allowed = hwloc_bitmap_alloc();
    assert_int_equal(hwloc_bitmap_list_sscanf(machine->allowed, allowed), 0);
    machine->request =
        (struct cores_request){topology, machine->allowed, mode, (int)strlen(nodes), machine->near};
    for (int rank = 0; rank < machine->request.rank_count; rank++) {
        machine->sets[rank] = hwloc_bitmap_alloc();
        machine->near[rank] = hwloc_get_numanode_obj_by_os_index(topology, nodes[rank] - '0');
    }
    cores_assign(&machine->request, machine->sets);
}

static void machine_free(struct machine *machine)
{
    for (int rank = 0; rank < machine->request.rank_count; rank++)
        hwloc_bitmap_free(machine->sets[rank]);
    hwloc_bitmap_free(machine->allowed);
    hwloc_topology_destroy(machine->request.topology);
}

static void check(const char *shape, const char *allowed, enum cores_mode mode, const char *nodes,
                  const char *expected)
{
    struct machine machine = {0};
    assign(&machine, shape, allowed, mode, nodes);
    struct buffer out = {0};
    for (int rank = 0; rank < machine.request.rank_count; rank++) {
        char text[128];
        hwloc_bitmap_list_snprintf(text, sizeof text, machine.sets[rank]);
        buffer_printf(&out, "%s%s", rank ? " " : "", text);
    }
    assert_string_equal(buffer_text(&out), expected);
    buffer_free(&out);
    machine_free(&machine);
}

TEST(ranks_get_the_cores_near_their_gpus)
{
    check(TWO_SOCKETS, "0-15", CORES_SHARE_OUT, "1010", "8-11 0-3 12-15 4-7");
    check(TWO_SOCKETS, "0-15", CORES_SHARE_OUT, "0001", "0-1 2-4 5-7 8-15");
    check("pack:2 [numa] core:2 pu:2(indexes=0,4,1,5,2,6,3,7)", "0-7", CORES_SHARE_OUT, "0011",
          "0,4 1,5 2,6 3,7");
}

TEST(cores_near_no_gpu_are_shared_out_too)
{
    check(TWO_SOCKETS, "0-15", CORES_SHARE_OUT, "00", "0-3,8-11 4-7,12-15");
    check(FOUR_NODES, "0-31", CORES_SHARE_OUT, "31", "16-31 0-15");
    check(TWO_SOCKETS, "0-15", CORES_SHARE_OUT, "1-", "8-15 0-7");
}

TEST(a_lopsided_cpuset_starves_no_rank)
{
    check(TWO_SOCKETS, "8-11", CORES_SHARE_OUT, "00", "8-9 10-11");
    check(TWO_SOCKETS, "7-15", CORES_SHARE_OUT, "01", "7,15 8-14");
    check(TWO_SOCKETS, "8-15", CORES_SHARE_OUT, "01", "14-15 8-13");
}

TEST(ranks_with_no_gpu_split_the_machine_along_its_sockets)
{
    check("pack:2 [numa] core:5 pu:1", "0-9", CORES_SHARE_OUT, "----", "0-1 2-4 5-6 7-9");
    check("pu:4", "0-3", CORES_SHARE_OUT, "--", "0-1 2-3");
}

TEST(more_ranks_than_cores_are_left_unbound)
{
    check("core:2 pu:2", "0-3", CORES_SHARE_OUT, "0-0", "0-3 0-3 0-3");
}

TEST(torchruns_modes)
{
    check(FOUR_NODES, "1-31", CORES_NODE, "003-", "1-7 1-7 24-31 1-31");
    check(FOUR_NODES, "0-15", CORES_NODE, "3", "0-15");
    check(FOUR_NODES, "0-31", CORES_SOCKET, "12", "0-15 16-31");
    check(FOUR_NODES, "0-31", CORES_EXCLUSIVE, "1112", "8-11 12-13 14-15 16-23");
    check(FOUR_NODES, "1-31", CORES_CORE_COMPLEX, "0001", "4-7 1-3 4-7 8-11");
    check(TWO_SOCKETS, "0-15", CORES_CORE_COMPLEX, "1", "8-15");
    assert_true(binding_mode_is_known("core-complex") && binding_mode_is_known("none"));
    assert_false(binding_mode_is_known("core"));
}

static void check_is_partition(const struct machine *machine)
{
    const struct cores_request *request = &machine->request;
    int core_count = cores_count(request->topology, request->allowed), counted = 0;
    hwloc_cpuset_t all = hwloc_bitmap_alloc();
    for (int rank = 0; rank < request->rank_count; rank++) {
        int own = cores_count(request->topology, machine->sets[rank]);
        assert_true(own >= 1 && 2 * own >= core_count / request->rank_count);
        counted += own;
        hwloc_bitmap_or(all, all, machine->sets[rank]);
    }
    assert_true(hwloc_bitmap_isequal(all, request->allowed));
    if (request->rank_count <= core_count)
        assert_int_equal(counted, core_count);
    hwloc_bitmap_free(all);
}

TEST(every_allowed_core_goes_to_exactly_one_rank)
{
    uint64_t seed = 3;
    for (int round = 0; round < 300; round++) {
        struct buffer allowed = {0};
        buffer_printf(&allowed, "%d", (int)test_random(&seed, 32));
        for (uint64_t left = test_random(&seed, 60); left; left--)
            buffer_printf(&allowed, ",%d", (int)test_random(&seed, 32));
        char nodes[RANK_LIMIT] = "";
        for (uint64_t rank = 0, count = 1 + test_random(&seed, 9); rank < count; rank++)
            nodes[rank] = "0123-"[test_random(&seed, 5)];
        struct machine machine = {0};
        assign(&machine, FOUR_NODES, allowed.data, CORES_SHARE_OUT, nodes);
        check_is_partition(&machine);
        machine_free(&machine);
        buffer_free(&allowed);
    }
}

TEST(a_gpus_node_is_found_by_its_bus_id)
{
    scratch_write("sys/bus/pci/devices/0000:3b:00.0/numa_node", "1\n");
    setenv("HWLOC_FSROOT", ".", 1);
    assert_int_equal(topology_pci_numa_node("00000000:3B:00.0"), 1);
    assert_int_equal(topology_pci_numa_node("00000000:3C:00.0"), -1);
    assert_int_equal(topology_pci_numa_node("[N/A]"), -1);
    unsetenv("HWLOC_FSROOT");
}

struct bound {
    cpu_set_t cpus;
    int memory_policy; /* -1 where asking is forbidden */
};

static struct bound bind_child(const struct binding *binding, int rank)
{
    struct bound bound = {.memory_policy = -1};
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    if (fork() == 0) {
        binding_apply(binding, rank);
        sched_getaffinity(0, sizeof bound.cpus, &bound.cpus);
        syscall(SYS_get_mempolicy, &bound.memory_policy, NULL, 0, NULL, 0);
        _exit(file_write_all(ends[1], &bound, sizeof bound));
    }
    close(ends[1]);
    assert_int_equal(read(ends[0], &bound, sizeof bound), sizeof bound);
    close(ends[0]);
    wait(NULL);
    return bound;
}

TEST(real_processes_are_bound_apart)
{
    struct bound whole = bind_child(NULL, 0);
    struct binding *lone = binding_plan(1, NULL, NULL), *none = binding_plan(2, NULL, "none");
    struct bound unbound = bind_child(none, 1);
    assert_true(CPU_EQUAL(&unbound.cpus, &whole.cpus));
    int core_count = binding_core_count(lone, 0);
    binding_destroy(lone);
    binding_destroy(none);
    if (core_count < 2)
        skip();

    struct binding *binding = binding_plan(2, NULL, NULL);
    struct bound first = bind_child(binding, 0), second = bind_child(binding, 1);
    assert_int_equal(CPU_COUNT(&first.cpus) + CPU_COUNT(&second.cpus), CPU_COUNT(&whole.cpus));
    CPU_OR(&first.cpus, &first.cpus, &second.cpus);
    assert_true(CPU_EQUAL(&first.cpus, &whole.cpus));
    assert_int_equal(binding_core_count(binding, 0) + binding_core_count(binding, 1), core_count);
    binding_destroy(binding);
}

TEST(near_memory_is_preferred_and_never_enforced)
{
    /* A made-up GPU has a known node only on a machine with one. */
    if (bind_child(NULL, 0).memory_policy != MPOL_DEFAULT ||
        hwloc_get_nbobjs_by_type(topology_get(), HWLOC_OBJ_NUMANODE) != 1)
        skip();
    struct gpu_list gpus = {.items = &(struct gpu){0}, .count = 1};
    struct binding *binding = binding_plan(1, &gpus, NULL);
    int policy = bind_child(binding, 0).memory_policy;
    assert_true(policy != MPOL_DEFAULT && policy != MPOL_BIND && policy != MPOL_INTERLEAVE);
    binding_destroy(binding);
}

int main(void)
{
    setenv("HWLOC_PLUGINS_PATH", "", 1); /* they are slow to load */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_get_the_cores_near_their_gpus),
        cmocka_unit_test(cores_near_no_gpu_are_shared_out_too),
        cmocka_unit_test(a_lopsided_cpuset_starves_no_rank),
        cmocka_unit_test(ranks_with_no_gpu_split_the_machine_along_its_sockets),
        cmocka_unit_test(more_ranks_than_cores_are_left_unbound),
        cmocka_unit_test(torchruns_modes),
        cmocka_unit_test(every_allowed_core_goes_to_exactly_one_rank),
        cmocka_unit_test(a_gpus_node_is_found_by_its_bus_id),
        cmocka_unit_test(real_processes_are_bound_apart),
        cmocka_unit_test(near_memory_is_preferred_and_never_enforced),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
