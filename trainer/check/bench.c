#include "trainer/check/bench.h"

#include <stdlib.h>

#include "base/clock.h"
#include "trainer/check/random_llama.h"
#include "trainer/devices.h"
#include "trainer/group.h"
#include "trainer/models/llama_family.h"
#include "trainer/optimizer.h"

enum { DEFAULT_STEPS = 5, CPU_SEQ_LEN = 512, GPU_SEQ_LEN = 4096 };

#define SHAPE(hidden_, ffn_, layers_, heads_, kv_heads_, vocabulary_, tied_)                       \
    {                                                                                              \
        .hidden = (hidden_), .ffn = (ffn_), .layers = (layers_), .heads = (heads_),                \
        .kv_heads = (kv_heads_), .head_size = (hidden_) / (heads_), .vocabulary = (vocabulary_),   \
        .tied = (tied_), .epsilon = 1e-5f, .theta = 500000                                         \
    }

static const struct {
    const char *name;
    struct llama_config config;
} shapes[] = {
    {"smollm2-135m", SHAPE(576, 1536, 30, 9, 3, 49152, true)},
    {"llama-3.2-1b", SHAPE(2048, 8192, 16, 32, 8, 128256, true)},
    {"llama-3-8b", SHAPE(4096, 14336, 32, 32, 8, 128256, false)},
};

struct bench {
    struct ddlora *job;
    struct device *device;
    struct group group;
    struct random_llama model;
    struct optimizer optimizer;
    int samples, seq_len; /* in a step, on this rank */
    struct ddlora_speed speed;
};

static int open_model(struct bench *self, struct error *error)
{
    const struct options *options = &self->job->options;
    const char *name = options->shape                ? options->shape
                       : device_is_cpu(self->device) ? "smollm2-135m"
                                                     : "llama-3.2-1b";
    struct lora lora = llama_family.lora;
    lora.rank = options->rank == UNSET ? lora.rank : (int)options->rank;
    lora.targets = options->targets ? options->targets : lora.targets;
    lora.dropout = options->dropout;
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (strcmp(shapes[i].name, name) == 0)
            return random_llama_open(&self->model, self->device, &shapes[i].config, lora,
                                     &self->job->stop, error);
    return error_set(error, "there is no --shape %s: choose %s, %s or %s", name, shapes[0].name,
                     shapes[1].name, shapes[2].name);
}

static int load(struct bench *self, struct error *error)
{
    const struct options *options = &self->job->options;
    struct llama *llama = &self->model.llama;
    int ranks = self->job->place.ranks;
    int usual_length = device_is_cpu(self->device) ? CPU_SEQ_LEN : GPU_SEQ_LEN;
    self->seq_len = options->seq_len == UNSET ? usual_length : (int)options->seq_len;
    self->samples = options->batch == UNSET ? 1 : (int)(options->batch + ranks - 1) / ranks;
    struct plan plan;
    if (llama_plan(llama, self->seq_len, self->samples, optimizer_bytes(&llama->adapter), &plan,
                   error) < 0 ||
        random_llama_load(&self->model, &plan, error) < 0)
        return -1;
    job_announce(self->job, "%d tokens at a time, %d of %d layers recomputed", plan.pack_rows,
                 plan.recomputed, llama->config.layers);
    int packed = plan.rows / self->seq_len, *lengths = xcalloc(packed, sizeof *lengths);
    for (int i = 0; i < packed; i++)
        lengths[i] = self->seq_len;
    random_llama_pack(&self->model, lengths, packed, 0);
    free(lengths);
    return optimizer_open(&self->optimizer, &llama->adapter, error);
}

static int compute(struct bench *self, int64_t step, double *loss, struct error *error)
{
    struct micro_batch batch = self->model.batch;
    for (int left = self->samples; left > 0; left -= batch.sample_count) {
        batch.sample_count = left < batch.sample_count ? left : batch.sample_count;
        batch.token_count = batch.sample_count * self->seq_len;
        batch.target_count = batch.token_count - batch.sample_count;
        if (llama_run(&self->model.llama, &batch, (struct pass){true, step}, error) < 0)
            return -1;
    }
    return llama_collect_loss(&self->model.llama, loss, error);
}

enum { WHOLE, COMPUTE, SUM, TIMES };

static int take_step(struct bench *self, int64_t step, double seconds[TIMES], struct error *error)
{
    struct adapter *adapter = &self->model.llama.adapter;
    double targets = (double)self->samples * (self->seq_len - 1), loss = 0;
    struct update update = {
        .step = step, .lr = llama_family.lr, .clip = 1, .weight = targets * self->job->place.ranks};
    double start = clock_now_seconds();
    if (compute(self, step, &loss, error) < 0)
        return -1;
    seconds[COMPUTE] = clock_now_seconds() - start;
    if (group_barrier(&self->group, error) < 0)
        return -1;
    double all_ready = clock_now_seconds();
    if (group_sum(&self->group, adapter->gradients, adapter->length, error) < 0)
        return -1;
    seconds[SUM] = clock_now_seconds() - all_ready;
    if (optimizer_measure(&self->optimizer, &update, error) < 0)
        return -1;
    optimizer_apply(&self->optimizer, &update);
    if (llama_collect_loss(&self->model.llama, &loss, error) < 0) /* waits for the update */
        return -1;
    seconds[WHOLE] = clock_now_seconds() - start;
    self->speed.loss = loss / targets;
    self->speed.grad_norm = update.grad_norm;
    return isfinite(loss + update.grad_norm) ? 0 : error_set(error, "the loss is not finite");
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, ascending);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

/* One more step comes first, untimed. */
static int measure(struct bench *self, struct error *error)
{
    size_t steps = self->job->options.steps == UNSET ? DEFAULT_STEPS : self->job->options.steps;
    double *times = xcalloc(TIMES * steps, sizeof *times), seconds[TIMES] = {0};
    int result = take_step(self, 1, seconds, error);
    for (size_t i = 0; result == 0 && i < steps; i++) {
        result = take_step(self, (int64_t)i + 2, seconds, error);
        for (int kind = 0; kind < TIMES; kind++)
            times[kind * steps + i] = seconds[kind];
    }
    self->speed.step_seconds = median(times + WHOLE * steps, steps);
    self->speed.compute_seconds = median(times + COMPUTE * steps, steps);
    self->speed.sum_seconds = median(times + SUM * steps, steps);
    free(times);
    return result;
}

int bench(struct ddlora *job, ddlora_speed_fn *on_speed, void *context)
{
    struct error *error = &job->error;
    struct bench self = {.job = job, .device = device_open(job, job->options.precision, error)};
    bool done = self.device && open_model(&self, error) == 0 && load(&self, error) == 0 &&
                group_join(&self.group, &job->place, self.device, &job->stop, error) == 0 &&
                measure(&self, error) == 0;
    if (done) {
        group_farewell(&self.group);
        struct ddlora_speed *speed = &self.speed;
        speed->rank = job->place.rank;
        speed->ranks = job->place.ranks;
        speed->host = job->place.host;
        speed->device = self.device->name;
        speed->dtype = device_precision_name(self.device, job->options.precision);
        speed->tokens = (int64_t)self.samples * self.seq_len;
        speed->planned_bytes = self.model.llama.plan.bytes;
        on_speed(context, speed);
    }
    group_leave(&self.group);
    optimizer_close(&self.optimizer);
    random_llama_close(&self.model);
    device_close(self.device);
    return done ? 0 : -1;
}
