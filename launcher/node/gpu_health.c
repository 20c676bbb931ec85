#include "launcher/node/gpu_health.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* The older name of the throttle reasons, which new drivers still take. */
#define HEALTH_QUERY                                                                               \
    "--query-gpu=uuid,temperature.gpu,utilization.gpu,clocks.sm,clocks_throttle_reasons.active,"   \
    "ecc.errors.uncorrected.volatile.total,memory.used"
#define CONTEXT_QUERY "--query-compute-apps=gpu_uuid,pid,used_memory"

enum { TIMEOUT_MS = 15000, CONTEXT_LIMIT = 4096 };

static const struct gpu_reading UNKNOWN = {VITALS_UNKNOWN, VITALS_UNKNOWN, VITALS_UNKNOWN,
                                           VITALS_UNKNOWN, VITALS_UNKNOWN, VITALS_UNKNOWN,
                                           false,          false};

/* "[N/A]" and its kin are unknown. */
static int next_number(char **row)
{
    const char *text = strsep(row, ",");
    char *end = NULL;
    long long value = text ? strtoll(text, &end, strstr(text, "0x") ? 16 : 10) : 0;
    return end == text || value < 0 || value > INT_MAX ? VITALS_UNKNOWN : (int)value;
}

/* Takes the row's first field. */
static int find_gpu(const struct gpu_list *list, char **row)
{
    const char *uuid = strsep(row, ",");
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].uuid, uuid) == 0)
            return (int)i;
    return -1;
}

/* The driver names such a GPU by its bus. Newer ones give its index, and may leave the bus out. */
static void mark_lost(struct gpu_health *health, const char *line)
{
    for (size_t i = 0; i < health->list->count; i++) {
        const char *bus = gpus_short_bus_id(&health->list->items[i]);
        char *by_index = xasprintf(" GPU%d: ", health->list->items[i].index);
        health->gpus[i].reading.is_lost |=
            (*bus && strcasestr(line, bus)) || strstr(line, by_index);
        free(by_index);
    }
}

static void parse_row(struct gpu_health *health, char *row)
{
    if (text_starts_with(row, GPUS_LOST_MESSAGE)) {
        mark_lost(health, row);
        return;
    }
    bool is_lost = strstr(row, "GPU is lost"), needs_reset = strstr(row, "GPU requires reset");
    int place = find_gpu(health->list, &row);
    if (place < 0)
        return;
    struct gpu_reading *reading = &health->gpus[place].reading;
    int *numbers[] = {&reading->celsius,  &reading->percent,    &reading->clock_mhz,
                      &reading->throttle, &reading->ecc_errors, &reading->used_mib};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        *numbers[i] = next_number(&row);
    reading->is_lost |= is_lost;
    reading->needs_reset = needs_reset;
}

void gpu_health_parse(struct gpu_health *health, const struct capture_result *result)
{
    struct strv rows = {0};
    for (size_t i = 0; i < health->list->count; i++)
        health->gpus[i].reading = UNKNOWN;
    health->is_hung = result->timed_out;
    if (!result->timed_out) {
        strv_split(&rows, buffer_text(&result->out), "\r\n");
        strv_split(&rows, buffer_text(&result->err), "\r\n");
    }
    for (size_t i = 0; i < rows.count; i++)
        parse_row(health, rows.items[i]);
    strv_free(&rows);
    health->readings++;
}

void gpu_health_parse_contexts(struct gpu_health *health, const struct capture_result *result)
{
    struct strv rows = {0};
    strv_split(&rows, buffer_text(&result->out), "\r\n");
    health->contexts = xreallocarray(health->contexts, rows.count + 1, sizeof *health->contexts);
    health->context_count = 0;
    health->is_hung = result->timed_out;
    for (size_t i = 0; i < rows.count && health->context_count < CONTEXT_LIMIT; i++) {
        char *row = rows.items[i];
        struct gpu_context *context = &health->contexts[health->context_count];
        context->gpu = find_gpu(health->list, &row);
        context->pid = next_number(&row);
        context->used_mib = next_number(&row);
        health->context_count += context->gpu >= 0 && context->pid > 0;
    }
    strv_free(&rows);
}

static void ask(struct gpu_health *health, char *query, capture_cb *callback)
{
    char *argv[] = {"nvidia-smi", query, "--format=csv,noheader,nounits", NULL};
    struct capture_request request = {
        .argv = argv, .env = health->env->items, .timeout_ms = TIMEOUT_MS};
    struct error unused;
    health->capture = capture_start(health->children, &request, callback, health, &unused);
    if (!health->capture)
        gpu_health_parse(health, &(struct capture_result){0});
}

static void contexts_cb(void *context, const struct capture_result *result)
{
    struct gpu_health *health = context;
    health->capture = NULL;
    gpu_health_parse_contexts(health, result);
}

static void health_cb(void *context, const struct capture_result *result)
{
    struct gpu_health *health = context;
    health->capture = NULL;
    gpu_health_parse(health, result);
    if (!result->timed_out)
        ask(health, CONTEXT_QUERY, contexts_cb);
}

void gpu_health_read(struct gpu_health *health)
{
    if (!health->capture && health->list->count)
        ask(health, HEALTH_QUERY, health_cb);
}

void gpu_health_init(struct gpu_health *health, const struct gpu_list *list,
                     struct children *children, const struct strv *env)
{
    *health = (struct gpu_health){.list = list,
                                  .gpus = xcalloc(list->count + 1, sizeof *health->gpus),
                                  .children = children,
                                  .env = env};
    for (size_t i = 0; i < list->count; i++)
        health->gpus[i] = (struct gpu_vitals){list->items[i].index, list->items[i].model, UNKNOWN};
}

void gpu_health_free(struct gpu_health *health)
{
    capture_cancel(health->capture);
    free(health->gpus);
    free(health->contexts);
    *health = (struct gpu_health){0};
}
