#include "trainer/models/llama_family.h"

#include <stdlib.h>

#include "base/strv.h"
#include "trainer/data/model_folder.h"
#include "trainer/models/peft.h"
#include "trainer/ops/ulimits.h"

struct llama_samples {
    struct samples samples;
    struct dataset *dataset;
    struct strv notes;
    struct packer *packer; /* made once there is a plan */
    struct llama_samples *next;
};

static void close_model(struct model *model)
{
    struct llama_model *self = (struct llama_model *)model;
    for (struct llama_samples *next, *samples = self->samples; samples; samples = next) {
        next = samples->next;
        packer_destroy(samples->packer);
        dataset_close(samples->dataset);
        strv_free(&samples->notes);
        free(samples);
    }
    llama_free(&self->llama);
    chat_close(self->chat);
    tokenizer_close(self->tokenizer);
    weights_close(&self->weights);
    free(self);
}

static int read_config(const char *folder, struct llama_config *config, struct error *error)
{
    json_t *json = model_folder_json(folder, "config.json", error);
    if (!json)
        return -1;
    int result = llama_config_parse(json, config, error);
    json_decref(json);
    return result < 0 ? error_prefix(error, "%s/config.json", folder) : 0;
}

static int open_parts(struct llama_model *self, const struct model_request *request,
                      struct error *error)
{
    const char *folder = request->folder;
    struct llama *llama = &self->llama;
    if (request->options->timesteps != UNSET || request->options->shift != UNSET)
        return error_set(error, "--timesteps and --shift are for video models");
    if (read_config(folder, &llama->config, error) < 0 ||
        weights_adopt(&self->weights, safetensors_open_folder(folder, "model", error)) < 0)
        return -1;
    if (safetensors_find(self->weights.file, "lm_head.weight"))
        llama->config.tied = false;
    struct weight_source source = {weights_take, &self->weights};
    if (llama_declare(llama, request->lora, source, error) < 0 ||
        weights_check_all_taken(&self->weights, "rotary_emb.inv_freq", error) < 0)
        return error_prefix(error, "%s", request->options->model);
    if (!(self->tokenizer = tokenizer_open(folder, error)))
        return -1;
    self->chat = chat_open(folder, self->tokenizer, request->options->chat_format, error);
    return self->chat ? 0 : -1;
}

static struct model *open_model(const struct model_request *request, struct error *error)
{
    struct llama_model *self = xcalloc(1, sizeof *self);
    self->options = request->options;
    self->threads = request->threads;
    self->llama = (struct llama){.device = request->device, .stop = request->stop};
    if (open_parts(self, request, error) < 0) {
        close_model(&self->model);
        return NULL;
    }
    self->model =
        (struct model){.adapter = &self->llama.adapter, .layers = self->llama.config.layers};
    return &self->model;
}

static struct model_prints fingerprints(const struct model *model)
{
    const struct llama_model *self = (const struct llama_model *)model;
    struct fingerprinter config;
    fingerprint_start(&config);
    fingerprint_add(&config, &self->llama.config, sizeof self->llama.config);
    return (struct model_prints){safetensors_fingerprint(self->weights.file),
                                 fingerprint_finish(&config),
                                 tokenizer_fingerprint(self->tokenizer)};
}

static struct dataset *open_dataset(struct llama_model *self, const char *path, struct error *error)
{
    const struct options *options = self->options;
    int positions = self->llama.config.max_positions;
    if (options->seq_len > positions) {
        error_write(error, "--seq-len %d is more than the model's max_position_embeddings, %d",
                    (int)options->seq_len, positions);
        return NULL;
    }
    int limit = positions < MAX_SEQ_LEN ? positions : MAX_SEQ_LEN;
    char *index_path = xasprintf("%s/checkpoints/%s.index", options->out,
                                 path == options->data ? "data" : "eval-data");
    struct dataset_options reading = {
        .prompt_field = options->prompt_field,
        .response_field = options->response_field,
        .seq_len = options->seq_len == UNSET ? limit : (int32_t)options->seq_len,
        .vocab_size = self->llama.config.vocabulary,
        .threads = ulimit_spare_threads(self->threads),
        .index_path = index_path,
        .stop = self->llama.stop,
    };
    struct dataset *dataset = dataset_open(path, self->chat, &reading, error);
    free(index_path);
    return dataset;
}

static struct samples *open_samples(struct model *model, const char *path, struct error *error)
{
    struct llama_model *self = (struct llama_model *)model;
    struct dataset *dataset = open_dataset(self, path, error);
    if (!dataset)
        return NULL;
    struct llama_samples *samples = xcalloc(1, sizeof *samples);
    if (!self->samples && chat_warning(self->chat))
        strv_add(&samples->notes, chat_warning(self->chat));
    strv_add_all(&samples->notes, (char *const *)dataset_notes(dataset));
    const struct dataset_summary *summary = dataset_summary(dataset);
    samples->samples = (struct samples){summary->samples, summary->tokens, summary->longest,
                                        summary->fingerprint, &samples->notes};
    samples->dataset = dataset;
    samples->next = self->samples;
    self->samples = samples;
    return &samples->samples;
}

/* Multiplications, in sixteenths of one token's way through the layers' linears. */
static int64_t sample_cost(const struct model *model, const struct samples *samples, int64_t sample)
{
    const struct llama_config *config = &((const struct llama_model *)model)->llama.config;
    struct sample_size size =
        dataset_sample_size(((const struct llama_samples *)samples)->dataset, sample);
    int64_t queries = config->heads * config->head_size,
            keys = config->kv_heads * config->head_size;
    int64_t linears = config->hidden * (2 * queries + 2 * keys + 3 * config->ffn);
    int64_t attention = 16 * 2 * queries * size.tokens / linears;
    int64_t head = 16 * (int64_t)config->hidden * config->vocabulary / (linears * config->layers);
    int64_t cost = size.tokens * (16 + attention) + size.targets * head;
    return cost < INT32_MAX ? cost : INT32_MAX;
}

static size_t working_bytes(const void *model, const struct plan *plan)
{
    return llama_working_bytes(&((const struct llama_model *)model)->llama, plan);
}

static int load(struct model *model, const struct plan *plan, struct error *error)
{
    struct llama_model *self = (struct llama_model *)model;
    /* Under dropout, the same tokens give other activations in each sample. */
    bool share_starts = self->llama.device->shares_keys && self->llama.adapter.lora.dropout == 0;
    for (struct llama_samples *samples = self->samples; samples; samples = samples->next)
        samples->packer = packer_create(samples->dataset, plan->rows, share_starts);
    return llama_load(&self->llama, plan, error);
}

static int run(struct model *model, struct samples *samples, const int64_t *chosen, int count,
               struct pass pass, struct tally *tally, struct error *error)
{
    struct llama *llama = &((struct llama_model *)model)->llama;
    struct packer *packer = ((struct llama_samples *)samples)->packer;
    struct batch_size size = packer_start(packer, chosen, count);
    tally->tokens += size.tokens;
    tally->weight += (double)size.targets;
    struct micro_batch batch;
    int more;
    while ((more = packer_next(packer, &batch, error)) > 0)
        if (llama_run(llama, &batch, pass, error) < 0)
            return -1;
    return more < 0 ? -1 : llama_collect_loss(llama, &tally->loss, error);
}

static int read_adapter(const struct model *model, const char *folder, float *values,
                        struct error *error)
{
    return peft_read(model->adapter, folder, values, error);
}

static int write_adapter(const struct model *model, const char *folder, const float *values,
                         struct error *error)
{
    const struct llama_model *self = (const struct llama_model *)model;
    return peft_write(model->adapter, self->options->model, folder, values, error);
}

const struct family llama_family = {
    .lora = {.rank = 16, .alpha = 32, .targets = "all"},
    .lr = 2e-4,
    .adapter_file = PEFT_WEIGHTS,
    .open = open_model,
    .close = close_model,
    .fingerprints = fingerprints,
    .open_samples = open_samples,
    .sample_cost = sample_cost,
    .working_bytes = working_bytes,
    .load = load,
    .run = run,
    .read_lora = peft_read_lora,
    .read_adapter = read_adapter,
    .write_adapter = write_adapter,
};
