#include "trainer/check/bench.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/strv.h"
#include "trainer/check/bench_model.h"
#include "trainer/job/devices.h"
#include "trainer/job/group.h"
#include "trainer/models/optimizer.h"
#include "trainer/ops/counts.h"

enum { DEFAULT_STEPS = 5 };

struct bench {
    struct ddlora *job;
    struct device *device;
    struct group group;
    const struct bench_family *kind;
    struct bench_model *model;
    struct optimizer optimizer;
    int samples; /* in a step, on this rank */
    struct ddlora_speed speed;
};

static int open_model(struct bench *self, struct error *error)
{
    const struct options *options = &self->job->options;
    const char *name = options->shape                ? options->shape
                       : device_is_cpu(self->device) ? "smollm2-135m"
                                                     : "llama-3.2-1b";
    self->kind = text_starts_with(name, "wan") ? &bench_wan : &bench_llama;
    struct model_request request = {.options = options,
                                    .device = self->device,
                                    .lora = self->kind->family->lora,
                                    .stop = &self->job->stop};
    request.lora.rank = options->rank == UNSET ? request.lora.rank : (int)options->rank;
    request.lora.targets = options->targets ? options->targets : request.lora.targets;
    request.lora.dropout = options->dropout;
    self->model = xcalloc(1, self->kind->size);
    return self->kind->open(self->model, name, &request, error);
}

static int load(struct bench *self, struct error *error)
{
    const struct options *options = &self->job->options;
    struct adapter *adapter = self->model->adapter;
    int ranks = self->job->place.ranks;
    self->samples = options->batch == UNSET ? 1 : pieces_of((int)options->batch, ranks);
    struct plan_request request = {
        .longest = self->model->tokens,
        .samples = self->samples,
        .layers = self->model->layers,
        .whole_samples = self->kind->family->whole_samples,
        .fixed_bytes = adapter_load_bytes(adapter) + optimizer_bytes(adapter),
        .working_bytes = self->kind->working_bytes,
        .model = self->model,
        .ulimit = plan_find_ulimit(adapter, job_threads(self->job), 2),
    };
    struct plan plan;
    if (plan_make(self->device, &request, &plan, error) < 0 ||
        self->kind->load(self->model, &plan, error) < 0)
        return -1;
    job_announce(self->job, "%d tokens at a time, %d of %d layers recomputed", plan.rows,
                 plan.recomputed, request.layers);
    self->speed.planned_bytes = plan.bytes;
    return optimizer_open(&self->optimizer, adapter, error);
}

enum { WHOLE, COMPUTE, SUM, TIMES };

static int take_step(struct bench *self, int64_t step, double seconds[TIMES], struct error *error)
{
    struct adapter *adapter = self->model->adapter;
    double targets = (double)self->samples * self->model->targets, loss = 0;
    struct update update = {.step = step,
                            .lr = self->kind->family->lr,
                            .clip = 1,
                            .weight = targets * self->job->place.ranks};
    double start = clock_now_seconds();
    if (self->kind->run(self->model, self->samples, (struct pass){true, step}, &loss, error) < 0)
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
    float value; /* fetched to wait for the update */
    if (self->device->ops->download(self->device, &value, adapter->values, sizeof value, error) < 0)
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
    bool done = self.device && open_model(&self, error) == 0 &&
                group_join(&self.group, &job->place, self.device, &job->stop, error) == 0 &&
                load(&self, error) == 0 && measure(&self, error) == 0;
    if (done) {
        group_farewell(&self.group);
        struct ddlora_speed *speed = &self.speed;
        speed->rank = job->place.rank;
        speed->ranks = job->place.ranks;
        speed->host = job->place.host;
        speed->device = self.device->name;
        speed->dtype = device_precision_name(self.device, job->options.precision);
        speed->tokens = (int64_t)self.samples * self.model->tokens;
        on_speed(context, speed);
    }
    group_leave(&self.group);
    optimizer_close(&self.optimizer);
    if (self.model)
        self.kind->close(self.model);
    free(self.model);
    device_close(self.device);
    return done ? 0 : -1;
}
