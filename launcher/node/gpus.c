#include "launcher/node/gpus.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/number.h"
#include "launcher/node/mig.h"
#include "launcher/node/topology.h"
#include "launcher/os/process.h"

#define QUERY "--query-gpu=index,uuid,pci.bus_id,driver_version,name"
#define FORMAT "--format=csv,noheader"
#define FIRST_NVSWITCH "/dev/nvidia-nvswitch0"

/* Without persistence mode, nvidia-smi spends about a second on each GPU. */
enum { TIMEOUT_MS = 15000 };
enum { INFORMATION_LIMIT_BYTES = 4096 };
enum { EXIT_BAD_ARGUMENT = 2, EXIT_NONE_FOUND = 6, EXIT_CORRUPT_INFOROM = 14 };

/* Older drivers know fewer fields. The fabric's state is set on NVSwitch systems from Hopper on,
 * also where a container hides the switches. */
static const char *const queries[] = {QUERY ",mig.mode.current,fabric.state",
                                      QUERY ",mig.mode.current", QUERY};

struct query {
    struct children *children;
    struct strv env;
    int64_t timeout_ms;
    size_t tries;
    struct gpu_list list; /* while its instances are asked for */
    gpus_cb *callback;
    void *context;
};

static bool copy_field(char *to, size_t size, const char *field)
{
    return field && (size_t)snprintf(to, size, "%s", field + strspn(field, " ")) < size;
}

static bool parse_line(char *line, struct gpu *gpu, struct gpu_list *list)
{
    struct error ignored;
    int64_t index;
    if (number_parse_int(strsep(&line, ","), 0, GPU_LIMIT - 1, &index, &ignored) < 0 ||
        !copy_field(gpu->uuid, sizeof gpu->uuid, strsep(&line, ",")) ||
        !copy_field(gpu->bus_id, sizeof gpu->bus_id, strsep(&line, ",")) ||
        !copy_field(list->driver, sizeof list->driver, strsep(&line, ",")) || !line)
        return false;
    gpu->index = (int)index;
    copy_field(gpu->model, sizeof gpu->model, strsep(&line, ","));
    gpu->is_mig = line && strstr(line, "Enabled");
    list->has_mig |= gpu->is_mig;
    if (line &&
        (strstr(line, "Completed") || strstr(line, "In Progress") || strstr(line, "Not Started")))
        list->has_nvswitch = true;
    return text_starts_with(gpu->uuid, "GPU-");
}

static struct gpu_list PRINTF_LIKE(1, 2) unknown(const char *format, ...)
{
    struct gpu_list list = {0};
    va_list args;
    va_start(args, format);
    vsnprintf(list.problem, sizeof list.problem, format, args);
    va_end(args);
    for (char *next = list.problem; *next; next++)
        if (!isascii(*next) || !isprint(*next))
            *next = '?';
    return list;
}

/* nvidia-smi prints its errors and warnings among the rows. */
static bool is_row(const char *line)
{
    return isdigit((unsigned char)line[0]);
}

static struct gpu_list parse_rows(const struct strv *lines)
{
    struct gpu_list list = {.items = xcalloc(GPU_LIMIT, sizeof *list.items)};
    for (size_t i = 0; i < lines->count; i++) {
        const char *line = lines->items[i];
        if (is_row(line) && list.count == GPU_LIMIT) {
            gpus_free(&list);
            return unknown("nvidia-smi lists more than %d GPUs", GPU_LIMIT);
        }
        char *fields = xstrdup(line);
        bool is_fine = is_row(line) ? parse_line(fields, &list.items[list.count++], &list)
                                    : !text_starts_with(line, GPUS_LOST_MESSAGE);
        free(fields);
        if (!is_fine) {
            gpus_free(&list);
            return unknown("nvidia-smi printed: %s", line);
        }
    }
    return list;
}

static const char *find_message(const struct strv *lines)
{
    for (size_t i = 0; i < lines->count; i++)
        if (!is_row(lines->items[i]))
            return lines->items[i];
    return "no message";
}

static bool has_answered(const struct capture_result *result)
{
    return !result->timed_out &&
           (result->exit_code == 0 || result->exit_code == EXIT_CORRUPT_INFOROM);
}

struct gpu_list gpus_parse(const struct capture_result *result)
{
    if (result->timed_out)
        return unknown("nvidia-smi did not answer; the driver may be hung");
    if (result->exit_code == EXIT_NONE_FOUND)
        return (struct gpu_list){0};
    struct strv lines = {0};
    struct gpu_list list;
    strv_split(&lines, buffer_text(&result->out), "\r\n");
    if (has_answered(result)) {
        const char *lost = strstr(buffer_text(&result->err), GPUS_LOST_MESSAGE);
        if (lost) /* newer drivers list the others, and succeed */
            strv_take(&lines, xstrndup(lost, strcspn(lost, "\r\n")));
        list = parse_rows(&lines);
    } else {
        strv_split(&lines, buffer_text(&result->err), "\r\n");
        list = unknown("nvidia-smi failed with status %d: %s", result->exit_code,
                       find_message(&lines));
    }
    strv_free(&lines);
    return list;
}

static void finish(struct query *query, struct gpu_list list)
{
    query->callback(query->context, list);
    strv_free(&query->env);
    free(query);
}

static void ask(struct query *query, const char *first, const char *second, capture_cb *callback)
{
    struct capture_request request = {
        .argv = (char *[]){"nvidia-smi", (char *)first, (char *)second, NULL},
        .env = query->env.items,
        .timeout_ms = query->timeout_ms};
    struct error error;
    if (capture_start(query->children, &request, callback, query, &error)) {
        topology_get(); /* binding will need it, and while nvidia-smi runs it costs no time */
        return;
    }
    gpus_free(&query->list);
    finish(query, unknown("%s", error.text));
}

static void on_instances(void *context, const struct capture_result *result)
{
    struct query *query = context;
    if (has_answered(result))
        mig_add_instances(&query->list, buffer_text(&result->out));
    else
        gpus_free(&query->list);
    finish(query, has_answered(result) ? query->list : gpus_parse(result));
}

static void on_answer(void *context, const struct capture_result *result)
{
    struct query *query = context;
    if (result->exit_code == EXIT_BAD_ARGUMENT && ++query->tries < COUNT_OF(queries)) {
        ask(query, queries[query->tries], FORMAT, on_answer);
        return;
    }
    query->list = gpus_parse(result);
    query->list.has_nvswitch = query->list.has_nvswitch || access(FIRST_NVSWITCH, F_OK) == 0;
    if (query->list.has_mig)
        ask(query, "-L", NULL, on_instances);
    else
        finish(query, query->list);
}

void gpus_query(struct children *children, const struct strv *env, gpus_cb *callback, void *context)
{
    struct query *query = xcalloc(1, sizeof *query);
    *query = (struct query){
        .children = children, .timeout_ms = TIMEOUT_MS, .callback = callback, .context = context};
    strv_add_all(&query->env, env->items);
    char *program = process_find_program("nvidia-smi", strv_getenv(env, "PATH"));
    const char *timeout = strv_getenv(env, "DDLAUNCH_GPU_TIMEOUT");
    struct error error;
    if (!program)
        finish(query, (struct gpu_list){0});
    else if (timeout && number_parse_duration_ms(timeout, &query->timeout_ms, &error) < 0)
        finish(query, unknown("DDLAUNCH_GPU_TIMEOUT: %s", error.text));
    else
        ask(query, queries[0], FORMAT, on_answer);
    free(program);
}

/* `name` is the start of exactly one UUID, or an index, which means a split GPU's first instance.
 */
static const struct gpu *find_gpu(const struct gpu_list *list, const char *name)
{
    char *end;
    long index = strtol(name, &end, 10);
    bool is_uuid = text_starts_with(name, "GPU-") || text_starts_with(name, MIG_PREFIX);
    const struct gpu *found = NULL;
    for (const struct gpu *gpu = list->items; gpu < list->items + list->count; gpu++) {
        if (end != name && gpu->index == index)
            return gpu;
        if (!is_uuid || !text_starts_with(gpu->uuid, name))
            continue;
        if (found)
            return NULL;
        found = gpu;
    }
    return found;
}

/* As in CUDA, the first name that fits no GPU ends the list, and a repeat empties it. */
static size_t choose(const struct gpu_list *list, char *names, struct gpu *kept)
{
    size_t count = 0;
    for (const char *name; (name = strsep(&names, ","));) {
        name += strspn(name, " ");
        const struct gpu *gpu = find_gpu(list, name);
        if (!gpu && count == 0 && text_starts_with(name, MIG_PREFIX)) {
            /* CUDA also takes MIG-GPU-UUID/GI/CI, which newer drivers do not list. */
            *kept = (struct gpu){.index = -1, .is_mig = true};
            copy_field(kept->uuid, sizeof kept->uuid, name);
            copy_field(kept->model, sizeof kept->model, list->items[0].model);
            return 1;
        }
        if (!gpu)
            break;
        for (size_t i = 0; i < count; i++)
            if (strcmp(kept[i].uuid, gpu->uuid) == 0)
                return 0;
        kept[count++] = *gpu;
    }
    return count;
}

void gpus_keep_visible(struct gpu_list *list, const char *visible)
{
    if (!visible || !list->count)
        return;
    char *names = xstrdup(visible);
    struct gpu *kept = xcalloc(list->count, sizeof *kept);
    list->count = choose(list, names, kept);
    free(list->items);
    list->items = kept;
    free(names);
}

const char *gpus_short_bus_id(const struct gpu *gpu)
{
    bool is_long = strlen(gpu->bus_id) > strlen("0000:00:00.0");
    return gpu->bus_id + (is_long && text_starts_with(gpu->bus_id, "0000") ? 4 : 0);
}

/* The N of /dev/nvidiaN, which is not nvidia-smi's index. -1 if it is not known. */
static int find_minor(const struct gpu *gpu)
{
    static const char LABEL[] = "Device Minor:";
    struct buffer text = {0};
    struct error unused;
    char *path = xasprintf("/proc/driver/nvidia/gpus/%s/information", gpus_short_bus_id(gpu));
    for (char *next = path; *next; next++)
        *next = (char)tolower((unsigned char)*next);
    file_read(path, INFORMATION_LIMIT_BYTES, &text, &unused);
    const char *line = strstr(buffer_text(&text), LABEL);
    int minor = line ? (int)strtol(line + strlen(LABEL), NULL, 10) : -1;
    buffer_free(&text);
    free(path);
    return minor;
}

static void add_device(struct strv *paths, const char *name)
{
    char *path = xasprintf("/dev/nvidia%s", name);
    if (access(path, F_OK) == 0)
        strv_add(paths, path);
    free(path);
}

void gpus_list_devices(const struct gpu_list *list, struct strv *paths)
{
    static const char *const shared[] = {"ctl", "-uvm", "-uvm-tools"};
    size_t before = paths->count;
    for (const struct gpu *gpu = list->items; gpu && gpu < list->items + list->count; gpu++) {
        char minor[16];
        snprintf(minor, sizeof minor, "%d", find_minor(gpu));
        if (!gpu->is_mig)
            add_device(paths, minor);
    }
    for (size_t i = 0; i < COUNT_OF(shared) && paths->count > before; i++)
        add_device(paths, shared[i]);
}

char *gpus_join_uuids(const struct gpu_list *list)
{
    struct buffer text = {0};
    for (size_t i = 0; i < list->count; i++)
        buffer_printf(&text, "%s%s", i ? "," : "", list->items[i].uuid);
    return buffer_take(&text);
}

char *gpus_describe(const struct gpu_list *list)
{
    struct buffer text = {0};
    for (size_t first = 0, end = 0; first < list->count; first = end) {
        while (end < list->count && strcmp(list->items[end].model, list->items[first].model) == 0)
            end++;
        buffer_printf(&text, "%zu x %s, ", end - first, list->items[first].model);
    }
    buffer_printf(&text, "driver %s%s", list->driver, list->has_nvswitch ? ", NVSwitch" : "");
    return buffer_take(&text);
}

void gpus_free(struct gpu_list *list)
{
    free(list->items);
    *list = (struct gpu_list){0};
}
