#include "trainer/run/run.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "trainer/check/selfcheck.h"
#include "trainer/data/model_folder.h"
#include "trainer/job/devices.h"

enum { DEFAULT_BATCH = 32, WARMUP_PERCENT = 3, LONGEST_DEFAULT_WARMUP = 100 };
enum { SLOW_TO_READ_BYTES = 500000000 };

/* What the user gave, else what --init-adapter has, else the family's default. */
static int choose_lora(struct run *run, struct lora *lora, struct error *error)
{
    const struct options *options = run->options;
    *lora = run->family->lora;
    if (options->init_adapter) {
        if (run->family->read_lora(options->init_adapter, &run->arena, lora, error) < 0)
            return -1;
        if ((options->rank != UNSET && options->rank != lora->rank) ||
            (options->alpha != UNSET && options->alpha != lora->alpha))
            return error_set(error,
                             "the adapter in %s has --rank %d and --alpha %g: leave those out",
                             options->init_adapter, lora->rank, lora->alpha);
    }
    lora->rank = options->rank == UNSET ? lora->rank : (int)options->rank;
    lora->alpha = options->alpha == UNSET ? lora->alpha : options->alpha;
    lora->targets = options->targets ? options->targets : lora->targets;
    lora->dropout = options->dropout;
    return 0;
}

static int open_model(struct run *run, const char *folder, struct error *error)
{
    const struct options *options = run->options;
    struct model_request request = {.folder = folder,
                                    .options = options,
                                    .threads = job_threads(run->job),
                                    .stop = &run->job->stop};
    if (!(run->family = family_of(folder, error)) || choose_lora(run, &request.lora, error) < 0 ||
        !(request.device = run->device = device_open(run->job, options->precision, error)))
        return -1;
    /* A bad card, driver or kernel must not spoil a run in silence. */
    if (!device_is_cpu(run->device) &&
        selfcheck_briefly(run->device, options->precision, error) < 0)
        return -1;
    if (!(run->model = run->family->open(&request, error)) ||
        !(run->start = adapter_host_vector(run->model->adapter, error)))
        return -1;
    if (options->init_adapter)
        return run->family->read_adapter(run->model, options->init_adapter, run->start, error);
    adapter_initial_values(run->model->adapter, random_at(options->seed, STREAM_ADAPTER),
                           run->start);
    return 0;
}

static struct samples *open_samples(struct run *run, const char *path, struct error *error)
{
    struct stat status;
    if (stat(path, &status) == 0 && status.st_size > SLOW_TO_READ_BYTES)
        job_announce(run->job, "reading %s (%.1f GB)", path, (double)status.st_size / 1e9);
    struct samples *samples = run->family->open_samples(run->model, path, error);
    if (!samples)
        return NULL;
    job_announce(run->job, "%s: %lld sample%s, %lld tokens, the longest %d", path,
                 (long long)samples->count, samples->count == 1 ? "" : "s",
                 (long long)samples->tokens, samples->longest);
    for (size_t i = 0; i < samples->notes->count; i++)
        job_announce(run->job, "%s", samples->notes->items[i]);
    return samples;
}

static int open_data(struct run *run, struct error *error)
{
    const char *held_out = run->options->eval_data;
    if (!(run->data = open_samples(run, run->options->data, error)))
        return -1;
    return !held_out || (run->held_out = open_samples(run, held_out, error)) ? 0 : -1;
}

static int plan_steps(struct run *run, struct error *error)
{
    const struct options *options = run->options;
    run->order = (struct order){options->seed, run->data->count,
                                options->batch == UNSET ? DEFAULT_BATCH : (int32_t)options->batch};
    double epochs = options->epochs == UNSET ? 1 : options->epochs;
    /* The small factor keeps 0.1 epochs of 30 steps from becoming 4. */
    double steps = options->steps != UNSET
                       ? (double)options->steps
                       : ceil(epochs * (double)order_steps_per_epoch(&run->order) * (1 - 1e-12));
    if (steps > MAX_STEPS)
        return error_set(error, "that makes %.0f steps, and the limit is %d", steps, MAX_STEPS);
    double warmup = fmin(ceil(steps * WARMUP_PERCENT / 100), LONGEST_DEFAULT_WARMUP);
    run->lr =
        (struct lr_plan){.schedule = options->schedule,
                         .peak = options->lr == UNSET ? run->family->lr : options->lr,
                         .warmup = options->warmup == UNSET ? (int64_t)warmup : options->warmup,
                         .steps = (int64_t)steps};
    return 0;
}

/* Of the whole run, at most: any two in a row are together more than full. */
static double micro_batches(const struct run *run)
{
    double steps = (double)run->lr.steps, count = (double)run->data->count;
    double samples = steps * fmin(run->order.batch, count);
    double tokens = samples * run->data->longest;
    double held_out = run->held_out ? (double)run->held_out->count : 0;
    return fmin(samples, steps + 2 * tokens / run->device->best_rows) + held_out;
}

static int plan_memory(struct run *run, struct error *error)
{
    const struct adapter *adapter = run->model->adapter;
    int longest = run->data->longest;
    if (run->held_out && run->held_out->longest > longest)
        longest = run->held_out->longest;
    /* On the CPU, the copy for the collectives shares the memory. */
    size_t host_bytes = device_is_cpu(run->device) ? adapter_bytes(adapter) : 0;
    struct plan_request request = {
        .longest = longest,
        .samples = run->order.batch,
        .layers = run->model->layers,
        .whole_samples = run->family->whole_samples,
        .fixed_bytes = adapter_load_bytes(adapter) + optimizer_bytes(adapter) + host_bytes,
        .working_bytes = run->family->working_bytes,
        .model = run->model,
        .ulimit = plan_find_ulimit(adapter, job_threads(run->job), micro_batches(run)),
    };
    return plan_make(run->device, &request, &run->plan, error);
}

static void identify_adapter(struct run *run)
{
    const struct adapter *adapter = run->model->adapter;
    struct identity *identity = &run->identity;
    struct fingerprinter printer;
    fingerprint_start(&printer);
    for (size_t t = 0; t < adapter->tensor_count; t++)
        fingerprint_add(&printer, adapter->tensors[t].module, strlen(adapter->tensors[t].module));
    struct fingerprint targets = fingerprint_finish(&printer);
    fingerprint_start(&printer);
    fingerprint_add(&printer, run->start, run->options->init_adapter ? adapter_bytes(adapter) : 0);
    struct fingerprint start = fingerprint_finish(&printer);
    identity_add(identity, FOR_THE_RUN, "--rank", "%d", adapter->lora.rank);
    identity_add(identity, FOR_THE_RUN, "--alpha", "%.15g", adapter->lora.alpha);
    identity_add(identity, FOR_THE_RUN, "--dropout", "%.15g", adapter->lora.dropout);
    identity_add_print(identity, FOR_THE_RUN, "--targets", &targets);
    identity_add_print(identity, FOR_THE_RUN, "--init-adapter",
                       run->options->init_adapter ? &start : NULL);
}

static void identify_options(struct run *run)
{
    const struct options *options = run->options;
    struct identity *identity = &run->identity;
    identity_add(identity, FOR_THE_RUN, "--batch", "%d", run->order.batch);
    identity_add(identity, FOR_THE_RUN, "--lr", "%.15g", run->lr.peak);
    if (options->warmup == UNSET) /* its length follows --steps, which may grow */
        identity_add(identity, FOR_THE_RUN, "--warmup", "the default");
    else
        identity_add(identity, FOR_THE_RUN, "--warmup", "%lld", (long long)options->warmup);
    identity_add(identity, FOR_THE_RUN, "--schedule", "%s", options_schedule_name(options));
    identity_add(identity, FOR_THE_RUN, "--weight-decay", "%.15g", options->weight_decay);
    identity_add(identity, FOR_THE_RUN, "--clip", "%.15g", options->clip);
    identity_add(identity, FOR_THE_RUN, "--seed", "%lld", (long long)options->seed);
    identity_add(identity, FOR_THE_RUN, "--dtype", "%s",
                 options_precision_name(options->precision));
    identity_add(identity, FOR_THIS_START, "--steps", "%lld", (long long)run->lr.steps);
    identity_add(identity, FOR_THIS_START, "--eval-every", "%lld", (long long)options->eval_every);
    identity_add(identity, FOR_THIS_START, "--shares", "%s",
                 options->shares == SHARES_EQUAL ? "equal" : "speed");
}

static void identify(struct run *run)
{
    struct identity *identity = &run->identity;
    struct model_prints prints = run->family->fingerprints(run->model);
    identity_add_print(identity, FOR_THE_RUN, "the model's config", &prints.config);
    identity_add_print(identity, FOR_THE_RUN, "the model's weights", &prints.weights);
    identity_add_print(identity, FOR_THE_RUN, "the tokenizer", &prints.tokenizer);
    identity_add_print(identity, FOR_THE_RUN, "--data (as tokens)", &run->data->fingerprint);
    const char *eval_data = identity_add_print(identity, FOR_THIS_START, "--eval-data (as tokens)",
                                               run->held_out ? &run->held_out->fingerprint : NULL);
    run->eval_data = run->held_out ? eval_data : NULL;
    if (run->model->objective)
        identity_add(identity, FOR_THE_RUN, "the loss", "%s", run->model->objective);
    identify_adapter(run);
    identify_options(run);
}

int run_open(struct run *run, struct ddlora *job, struct error *error)
{
    *run = (struct run){.job = job, .options = &job->options};
    history_start(&run->history);
    char *folder = model_folder_find(run->options->model, error);
    bool ready = folder && open_model(run, folder, error) == 0 && open_data(run, error) == 0 &&
                 plan_steps(run, error) == 0 && plan_memory(run, error) == 0;
    free(folder);
    if (!ready)
        return -1;
    identify(run);
    if (group_join(&run->group, &job->place, run->device, &job->stop, error) < 0 ||
        identity_compare_ranks(&run->identity, &run->group, error) < 0)
        return -1;
    /* Joining may have taken memory that was planned for. */
    if (run->plan.bytes > run->device->free_bytes && plan_memory(run, error) < 0)
        return -1;
    return output_claim(&run->output, job, &run->group, error);
}

int run_load(struct run *run, struct error *error)
{
    struct adapter *adapter = run->model->adapter;
    int ranks = run->job->place.ranks;
    job_announce(run->job, "training %zu parameters for %lld step%s on %d rank%s", adapter->length,
                 (long long)run->lr.steps, run->lr.steps == 1 ? "" : "s", ranks,
                 ranks == 1 ? "" : "s");
    job_announce(run->job,
                 "%s, %s: %zu MiB planned, %d tokens at a time, %d of %d layers recomputed",
                 run->device->name, device_precision_name(run->device, run->options->precision),
                 run->plan.bytes >> 20, run->plan.rows, run->plan.recomputed, run->model->layers);
    if (run->family->load(run->model, &run->plan, error) < 0)
        return -1;
    adapter_upload(adapter, run->start);
    free(run->start);
    run->start = NULL;
    return run->optimizer.adapter ? 0 : optimizer_open(&run->optimizer, adapter, error);
}

void run_close(struct run *run)
{
    group_leave(&run->group);
    output_close(&run->output);
    optimizer_close(&run->optimizer);
    if (run->model)
        run->family->close(run->model);
    device_close(run->device);
    history_free(&run->history);
    arena_free(&run->arena);
    free(run->start);
}
