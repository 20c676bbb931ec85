#include "launcher/doctor/examine.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json_text.h"
#include "base/number.h"
#include "launcher/core/job.h"
#include "launcher/doctor/errand.h"
#include "launcher/doctor/facts.h"
#include "launcher/doctor/ring.h"
#include "launcher/os/process.h"
#include "rendezvous/store_client.h"

enum { CONNECT_MS = 30000, BENCH_MS = 180000, PATIENCE_MS = 2 * BENCH_MS };

struct exam {
    int rank, ranks, local_rank, node, nodes, port;
    struct store_client *store;
    struct children *children;
    struct arena arena;
    struct error error;
};

static int read_place(struct exam *exam)
{
    static const char *const names[] = {"RANK",       "WORLD_SIZE",       "LOCAL_RANK",
                                        "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_PORT"};
    int *values[] = {&exam->rank, &exam->ranks, &exam->local_rank,
                     &exam->node, &exam->nodes, &exam->port};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *text = getenv(names[i]);
        int64_t value;
        if (number_parse_int(text ? text : "", 0, INT_MAX, &value, &exam->error) < 0)
            return error_prefix(&exam->error, "%s", names[i]);
        *values[i] = (int)value;
    }
    return 0;
}

static const char *key(struct exam *exam, const char *name, int number)
{
    return arena_printf(&exam->arena, "doctor/%s/%d", name, number);
}

/* Takes over the value. */
static int put(struct exam *exam, const char *name, int number, json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    int result = text ? store_client_set(exam->store, key(exam, name, number), text, strlen(text),
                                         &exam->error)
                      : error_set(&exam->error, "cannot write the report");
    free(text);
    json_decref(value);
    return result;
}

static json_t *get(struct exam *exam, const char *name, int number)
{
    struct buffer text = {0};
    json_t *value = NULL;
    if (store_client_get(exam->store, key(exam, name, number), PATIENCE_MS, &text, &exam->error) ==
            0 &&
        !(value = json_loads(buffer_text(&text), JSON_DECODE_ANY, NULL)))
        error_write(&exam->error, "a report was garbled");
    buffer_free(&text);
    return value;
}

/* A node that cannot listen says why, and the one before it tests nothing. */
static int test_network(struct exam *exam, json_t *report)
{
    struct address address = ADDRESS_ANY;
    struct error problem;
    int port = 0, listener = ring_listen(report, &problem);
    if (listener < 0 || socket_local_address(listener, &address, &port) < 0)
        json_object_set_new(report, "interface_problem", json_text(problem.text));
    json_t *next = NULL;
    const char *text;
    if (put(exam, "door", exam->node, json_pack("[si]", address_format(address).text, port)) == 0)
        next = get(exam, "door", (exam->node + 1) % exam->nodes);
    if (exam->nodes > 1 && json_unpack(next, "[si]", &text, &port) == 0 && port &&
        address_parse(text, &address))
        ring_test(report, listener, address, port);
    file_close(&listener);
    int result = next ? 0 : -1;
    json_decref(next);
    return result;
}

static int examine_node(struct exam *exam)
{
    const char *host = getenv("DDLAUNCH_HOST");
    char *trainer = process_find_program("ddtrain", getenv("PATH"));
    json_t *report = json_pack("{so si sb}", "host", json_text(host ? host : ""), "first_rank",
                               exam->rank, "has_ddtrain", trainer != NULL);
    free(trainer);
    if (test_network(exam, report) < 0) {
        json_decref(report);
        return -1;
    }
    facts_add(report, exam->children);
    return put(exam, "node", exam->node, report);
}

static json_t *get_all(struct exam *exam, const char *name, int count)
{
    json_t *all = json_array();
    for (int i = 0; i < count; i++)
        if (json_array_append_new(all, get(exam, name, i)) < 0) {
            json_decref(all);
            return NULL;
        }
    return all;
}

/* Ranks can sum together only on one kind of device. "" if there is nothing to time. */
static const char *choose_device(const json_t *nodes, int ranks)
{
    size_t trainers = 0, gpu_nodes = 0, count = json_array_size(nodes);
    for (size_t i = 0; i < count; i++) {
        trainers += json_is_true(json_object_get(json_array_get(nodes, i), "has_ddtrain"));
        gpu_nodes += json_array_size(json_object_get(json_array_get(nodes, i), "gpus")) > 0;
    }
    return trainers < count          ? ""
           : gpu_nodes == count      ? "cuda"
           : gpu_nodes || ranks == 1 ? ""
                                     : "cpu";
}

static bool another_has_failed(void *context)
{
    struct exam *exam = context;
    return store_client_check(exam->store, key(exam, "failed", 0), &exam->error) != 0;
}

static int time_device(struct exam *exam, const char *device)
{
    /* On a CPU it is only the all-reduce that matters, so the model is cut short. */
    char *argv[] = {"ddtrain",      "bench",      "--json",       "--steps=3", "--device",
                    (char *)device, "--layers=1", "--seq-len=16", NULL};
    if (strcmp(device, "cpu") != 0)
        argv[COUNT_OF(argv) - 3] = NULL;
    json_t *speed = *device ? errand_run(exam->children,
                                         &(struct errand){argv, BENCH_MS, another_has_failed, exam})
                            : NULL;
    if (json_object_get(speed, "error"))
        put(exam, "failed", 0, json_true());
    return put(exam, "speed", exam->rank, speed ? speed : json_null());
}

static int print_reports(struct exam *exam, json_t *nodes)
{
    json_t *speeds = get_all(exam, "speed", exam->ranks), *node;
    size_t at;
    if (!speeds)
        return -1;
    json_array_foreach (nodes, at, node) {
        json_t *own = json_array(), *next = json_array_get(nodes, at + 1);
        json_int_t end =
            next ? json_integer_value(json_object_get(next, "first_rank")) : exam->ranks;
        for (json_int_t rank = json_integer_value(json_object_get(node, "first_rank"));
             rank < end && rank < exam->ranks; rank++)
            json_array_append(own, json_array_get(speeds, (size_t)rank));
        json_object_set_new(node, "speeds", own);
        fputs(EXAMINE_MARK, stdout);
        json_dumpf(node, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
    }
    json_decref(speeds);
    return 0;
}

/* Rank 0 chooses once every node is done, which also keeps the timings apart from the rest. */
static int take_part(struct exam *exam, bool prints)
{
    if (exam->local_rank == 0 && examine_node(exam) < 0)
        return -1;
    json_t *nodes = prints ? get_all(exam, "node", exam->nodes) : NULL, *device = NULL;
    bool is_fine =
        (nodes || !prints) &&
        (exam->rank ||
         put(exam, "device", 0, json_string(choose_device(nodes, exam->ranks))) == 0) &&
        (device = get(exam, "device", 0)) &&
        time_device(exam, json_is_string(device) ? json_string_value(device) : "") == 0 &&
        (!prints || print_reports(exam, nodes) == 0);
    json_decref(nodes);
    json_decref(device);
    return is_fine ? 0 : -1;
}

int examine_main(bool each_node_prints)
{
    struct event_base *base = event_base_new();
    struct exam exam = {.children = children_create(base)};
    const char *master = getenv("MASTER_ADDR");
    bool is_fine = read_place(&exam) == 0 &&
                   (exam.store = store_client_connect(master ? master : "", exam.port, CONNECT_MS,
                                                      &exam.error)) &&
                   take_part(&exam, each_node_prints ? !exam.local_rank : !exam.rank) == 0;
    if (!is_fine)
        fprintf(stderr, "%s\n", exam.error.text);
    store_client_destroy(exam.store);
    children_destroy(exam.children);
    event_base_free(base);
    arena_free(&exam.arena);
    return is_fine ? 0 : EXIT_OWN_FAILURE;
}
