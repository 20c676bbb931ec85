#include "launcher/core/gpu_faults.h"

#include <stdlib.h>
#include <string.h>

enum {
    HOT_CELSIUS = 83, /* where most models begin to slow down */
    HOTTER_CELSIUS = 15,
    BUSY_PERCENT = 80,
    SLOW_CLOCK_PERCENT = 70,
    CAPPED_CLOCK_PERCENT = 50, /* a GPU that only waits runs faster than one at its power cap */
    STEADY_READINGS = 3,       /* for clocks and throttling, which flicker */
    SAID_LIMIT = 16,
    HARDWARE_THROTTLES = THROTTLE_HARDWARE | THROTTLE_HARDWARE_THERMAL | THROTTLE_POWER_BRAKE,
};

static const struct gpu_vitals *gpu_of(const struct gpu_finding *finding)
{
    return &finding->node->vitals.gpus[finding->place];
}

static int throttles(const struct gpu_reading *reading, int mask)
{
    return reading->throttle > 0 ? reading->throttle & mask : 0;
}

static int busy_clock(const struct gpu_reading *reading)
{
    return reading->percent >= BUSY_PERCENT ? reading->clock_mhz : VITALS_UNKNOWN;
}

/* The known values of one model. */
struct spread {
    int *values;
    int count;
};

static int ascending(const void *left, const void *right)
{
    int a = *(const int *)left, b = *(const int *)right;
    return (a > b) - (a < b);
}

static void spread_add(struct spread *spread, int value)
{
    if (value >= 0)
        spread->values[spread->count++] = value;
}

/* The median without `own`. Of two in the middle, `upper` picks one. */
static int median_of_others(const struct spread *spread, int own, bool upper)
{
    int others = spread->count - (own >= 0), middle = (others - !upper) / 2;
    if (others < 1)
        return VITALS_UNKNOWN;
    return spread->values[middle + (own >= 0 && own <= spread->values[middle])];
}

static enum gpu_fault diagnose(const struct gpu_finding *finding, bool is_heat_common)
{
    const struct gpu_reading *reading = &gpu_of(finding)->reading;
    int slow = throttles(reading, THROTTLE_POWER_CAP) ? CAPPED_CLOCK_PERCENT : SLOW_CLOCK_PERCENT;
    if (reading->is_lost)
        return GPU_LOST;
    if (reading->needs_reset)
        return GPU_NEEDS_RESET;
    if (reading->ecc_errors > 0)
        return GPU_ECC_ERRORS;
    if (reading->celsius >= HOT_CELSIUS && finding->usual_celsius >= 0 &&
        reading->celsius - finding->usual_celsius >= HOTTER_CELSIUS)
        return GPU_HOT;
    if (throttles(reading, HARDWARE_THROTTLES | (is_heat_common ? 0 : THROTTLE_SOFTWARE_THERMAL)))
        return GPU_THROTTLED;
    if (busy_clock(reading) >= 0 && 100LL * reading->clock_mhz < (int64_t)slow * finding->usual_mhz)
        return GPU_SLOW_CLOCK;
    return GPU_HEALTHY;
}

static void compare_model(struct gpu_finding **group, int count)
{
    struct spread heat = {xcalloc((size_t)count, sizeof(int)), 0};
    struct spread clocks = {xcalloc((size_t)count, sizeof(int)), 0};
    int overheating = 0;
    for (int i = 0; i < count; i++) {
        const struct gpu_reading *reading = &gpu_of(group[i])->reading;
        spread_add(&heat, reading->celsius);
        spread_add(&clocks, busy_clock(reading));
        overheating += throttles(reading, THROTTLE_SOFTWARE_THERMAL) != 0;
    }
    qsort(heat.values, (size_t)heat.count, sizeof(int), ascending);
    qsort(clocks.values, (size_t)clocks.count, sizeof(int), ascending);
    for (int i = 0; i < count; i++) {
        const struct gpu_reading *reading = &gpu_of(group[i])->reading;
        group[i]->usual_celsius = median_of_others(&heat, reading->celsius, false);
        group[i]->usual_mhz = median_of_others(&clocks, busy_clock(reading), true);
        group[i]->fault = diagnose(group[i], 2 * overheating > count);
    }
    free(heat.values);
    free(clocks.values);
}

static int by_model(const void *a, const void *b)
{
    return strcmp(gpu_of(*(struct gpu_finding *const *)a)->model,
                  gpu_of(*(struct gpu_finding *const *)b)->model);
}

struct gpu_finding *gpu_faults_find(const struct scene_node *nodes, int node_count, int *count)
{
    size_t total = 0;
    for (int i = 0; i < node_count; i++)
        total += (size_t)nodes[i].vitals.gpu_count;
    struct gpu_finding *findings = xcalloc(total + 1, sizeof *findings);
    struct gpu_finding **sorted = xcalloc(total + 1, sizeof *sorted);
    *count = 0;
    for (int i = 0; i < node_count; i++)
        for (int place = 0; place < nodes[i].vitals.gpu_count; place++, ++*count) {
            findings[*count] = (struct gpu_finding){.node = &nodes[i], .place = place};
            sorted[*count] = &findings[*count];
        }
    qsort(sorted, total, sizeof *sorted, by_model);
    for (int first = 0, end = 0; first < *count; first = end) {
        while (end < *count && by_model(&sorted[first], &sorted[end]) == 0)
            end++;
        compare_model(sorted + first, end - first);
    }
    free(sorted);
    return findings;
}

static const char *throttle_cause(const struct gpu_reading *reading)
{
    if (throttles(reading, THROTTLE_HARDWARE_THERMAL | THROTTLE_SOFTWARE_THERMAL))
        return "heat";
    return throttles(reading, THROTTLE_POWER_BRAKE) ? "its power supply" : "its hardware";
}

static void add_cure(const struct gpu_finding *finding, bool has_host_list, struct buffer *text)
{
    const struct scene_node *node = finding->node;
    if (node->vitals.gpu_count == 1) {
        buffer_printf(text, has_host_list ? "; -x %s leaves it out" : "; run without %s",
                      node->host);
    } else if (has_host_list) {
        buffer_printf(text, "; --exclude %s:%d leaves it out", node->host, finding->place);
    } else {
        const char *separator = "; --env CUDA_VISIBLE_DEVICES=";
        for (int i = 0; i < node->vitals.gpu_count; i++)
            if (i != finding->place) {
                buffer_printf(text, "%s%d", separator, node->vitals.gpus[i].index);
                separator = ",";
            }
        buffer_add_text(text, " leaves it out");
    }
}

void gpu_faults_describe(const struct gpu_finding *finding, bool has_host_list, struct buffer *text)
{
    const struct gpu_vitals *gpu = gpu_of(finding);
    const struct gpu_reading *reading = &gpu->reading;
    buffer_printf(text, "GPU %d on %s (%s) ", gpu->index, finding->node->host, gpu->model);
    if (finding->fault == GPU_LOST)
        buffer_add_text(text, "has fallen off the bus");
    else if (finding->fault == GPU_NEEDS_RESET)
        buffer_add_text(text, "has failed, and needs a reset (nvidia-smi -r, as root)");
    else if (finding->fault == GPU_ECC_ERRORS)
        buffer_printf(text, "has uncorrected ECC errors (%d)", reading->ecc_errors);
    else if (finding->fault == GPU_HOT)
        buffer_printf(text, "is at %d C while the others of its model are at %d C",
                      reading->celsius, finding->usual_celsius);
    else if (finding->fault == GPU_THROTTLED)
        buffer_printf(text, "is being slowed down by %s", throttle_cause(reading));
    else
        buffer_printf(text, "runs at %d MHz while the others of its model run at %d MHz",
                      reading->clock_mhz, finding->usual_mhz);
    add_cure(finding, has_host_list, text);
}

/* ---- Over time ---- */

struct gpu_notes {
    int64_t reading; /* the last that was counted */
    int sick_readings;
    enum gpu_fault said;
};

struct gpu_faults {
    const struct scene *scene;
    bool has_host_list, said_strays;
    struct gpu_notes *notes; /* by rank */
    int64_t readings;
    int said_count;
};

static void follow(struct gpu_faults *faults, const struct gpu_finding *finding)
{
    const struct scene_node *node = finding->node;
    struct rank_set users = {0};
    for (int i = 0; i < node->vitals.rank_count; i++)
        if (node->vitals.ranks[i].gpu == finding->place)
            rank_set_add(&users, node->first_rank + i);
    struct gpu_notes *notes = users.count ? &faults->notes[users.items[0]] : NULL;
    if (notes && notes->reading != node->vitals.gpu_readings) {
        notes->reading = node->vitals.gpu_readings;
        notes->sick_readings = finding->fault ? notes->sick_readings + 1 : 0;
    }
    if (notes && finding->fault > notes->said && faults->said_count < SAID_LIMIT &&
        (finding->fault >= GPU_HOT || notes->sick_readings >= STEADY_READINGS)) {
        struct buffer text = {0};
        notes->said = finding->fault;
        gpu_faults_describe(finding, faults->has_host_list, &text);
        if (++faults->said_count == SAID_LIMIT)
            buffer_add_text(&text, " (no more GPUs will be named; see ddlaunch status)");
        scene_warn(faults->scene, WARNING_GPU, &users, &text);
    }
    rank_set_free(&users);
}

static void point_out_strays(struct gpu_faults *faults)
{
    const struct scene *scene = faults->scene;
    struct rank_set strays = {0};
    for (int i = 0; i < scene->rank_count; i++)
        if (scene->ranks[i].vitals.stray_mib && scene->ranks[i].vitals.stray_gpu >= 0)
            rank_set_add(&strays, i);
    if (!strays.count)
        return;
    const struct scene_rank *first = &scene->ranks[strays.items[0]];
    struct buffer text = {0};
    scene_name(scene, &strays, &text);
    buffer_printf(&text,
                  " also %s a context on another rank's GPU (%d MiB on GPU %d of %s): call "
                  "torch.cuda.set_device first, and give torch.load a map_location",
                  strays.count == 1 ? "holds" : "hold", first->vitals.stray_mib,
                  first->node->vitals.gpus[first->vitals.stray_gpu].index, first->node->host);
    scene_warn(scene, WARNING_GPU, &strays, &text);
    faults->said_strays = true;
    rank_set_free(&strays);
}

void gpu_faults_judge(struct gpu_faults *faults)
{
    const struct scene *scene = faults->scene;
    int64_t readings = 0;
    for (int i = 0; i < scene->node_count; i++)
        readings += scene->nodes[i].vitals.gpu_readings % INT32_MAX;
    if (readings == faults->readings)
        return;
    faults->readings = readings;
    int count;
    struct gpu_finding *findings = gpu_faults_find(scene->nodes, scene->node_count, &count);
    for (int i = 0; i < count; i++)
        follow(faults, &findings[i]);
    free(findings);
    if (!faults->said_strays)
        point_out_strays(faults);
}

struct gpu_faults *gpu_faults_create(const struct scene *scene, bool has_host_list)
{
    struct gpu_faults *faults = xcalloc(1, sizeof *faults);
    faults->scene = scene;
    faults->has_host_list = has_host_list;
    faults->notes = xcalloc((size_t)scene->rank_count, sizeof *faults->notes);
    return faults;
}

void gpu_faults_destroy(struct gpu_faults *faults)
{
    if (faults)
        free(faults->notes);
    free(faults);
}
