#include "trainer/models/wan_family.h"

#include <stdlib.h>

#include "trainer/data/json_fields.h"
#include "trainer/data/model_folder.h"
#include "trainer/models/wan_adapter.h"
#include "trainer/ops/block.h"

#define PIPELINE_INDEX "model_index.json"
#define WEIGHTS_STEM "diffusion_pytorch_model"

const struct wan_objective wan_usual_objective = {TIMESTEPS_LOGIT_NORMAL, 3};

struct wan_samples {
    struct samples samples;
    struct clips clips;
    struct wan_samples *next;
};

struct wan_model {
    struct model model;
    struct wan wan;
    struct weights weights;
    struct wan_samples *samples; /* a list */
    struct arena arena;
};

bool wan_folder_is_diffusers(const char *folder)
{
    if (model_folder_has(folder, PIPELINE_INDEX) || model_folder_has(folder, "transformer"))
        return true;
    json_t *config = model_folder_json(folder, "config.json", &(struct error){0});
    bool is_wan = field_is(config, "_class_name", "WanTransformer3DModel");
    json_decref(config);
    return is_wan;
}

static void close_model(struct model *model)
{
    struct wan_model *self = (struct wan_model *)model;
    for (struct wan_samples *samples = self->samples; samples; samples = samples->next)
        clips_close(&samples->clips);
    wan_free(&self->wan);
    weights_close(&self->weights);
    arena_free(&self->arena);
    free(self);
}

static int check_pipeline(const char *folder, struct error *error)
{
    json_t *index = model_folder_json(folder, PIPELINE_INDEX, error);
    int result = index ? 0 : -1;
    if (index && !text_starts_with(field_text(index, "_class_name"), "Wan"))
        result = error_set(error, "%s is a %s; of diffusers' models only Wan 2.1 is supported",
                           folder, field_text(index, "_class_name"));
    else if (field_get(index, "boundary_ratio") || field_is_set(index, "expand_timesteps"))
        result = error_set(error, "%s is a Wan 2.2, and only Wan 2.1 is supported", folder);
    json_decref(index);
    return result;
}

static int read_config(const char *folder, struct wan_config *config, struct error *error)
{
    json_t *json = model_folder_json(folder, "config.json", error);
    int result = json ? wan_config_parse(json, config, error) : -1;
    if (json && result < 0)
        error_write_prefix(error, "%s/config.json", folder);
    json_decref(json);
    return result;
}

static int read_options(struct wan_model *self, const struct options *options, struct error *error)
{
    if (options->prompt_field || options->chat_format || options->seq_len != UNSET)
        return error_set(error, "--prompt-field, --chat-format and --seq-len are for language "
                                "models; ddprepare sets the captions and sizes of clips");
    struct wan_objective *objective = &self->wan.objective;
    *objective = wan_usual_objective;
    if (options->timesteps != UNSET)
        objective->timesteps = options->timesteps;
    if (options->shift != UNSET)
        objective->shift = options->shift;
    self->model.objective =
        arena_printf(&self->arena, "--timesteps %s --shift %.15g",
                     options_timesteps_name(objective->timesteps), objective->shift);
    return 0;
}

static int open_parts(struct wan_model *self, const struct model_request *request,
                      struct error *error)
{
    const char *folder = request->folder;
    if (read_options(self, request->options, error) < 0 ||
        (model_folder_has(folder, PIPELINE_INDEX) && check_pipeline(folder, error) < 0))
        return -1;
    if (model_folder_has(folder, PIPELINE_INDEX) || model_folder_has(folder, "transformer"))
        folder = arena_printf(&self->arena, "%s/transformer", folder);
    if (read_config(folder, &self->wan.config, error) < 0 ||
        weights_adopt(&self->weights, safetensors_open_folder(folder, WEIGHTS_STEM, error)) < 0)
        return -1;
    struct weight_source source = {weights_take, &self->weights};
    if (wan_declare(&self->wan, request->lora, source, error) < 0 ||
        weights_check_all_taken(&self->weights, "norm_added_q.weight", error) < 0)
        return error_prefix(error, "%s", request->options->model);
    self->model.adapter = &self->wan.adapter;
    self->model.layers = self->wan.config.layers;
    return 0;
}

static struct model *open_model(const struct model_request *request, struct error *error)
{
    struct wan_model *self = xcalloc(1, sizeof *self);
    self->wan = (struct wan){.device = request->device, .stop = request->stop};
    if (open_parts(self, request, error) == 0)
        return &self->model;
    close_model(&self->model);
    return NULL;
}

static struct model_prints fingerprints(const struct model *model)
{
    const struct wan_model *self = (const struct wan_model *)model;
    struct fingerprinter config;
    fingerprint_start(&config);
    fingerprint_add(&config, &self->wan.config, sizeof self->wan.config);
    return (struct model_prints){.weights = safetensors_fingerprint(self->weights.file),
                                 .config = fingerprint_finish(&config)};
}

static struct samples *open_samples(struct model *model, const char *path, struct error *error)
{
    struct wan_model *self = (struct wan_model *)model;
    const struct wan_config *config = &self->wan.config;
    struct clip_needs needs = {.channels = config->channels,
                               .text_width = config->text_dim,
                               .max_text_rows = config->text_rows,
                               .image_width = config->image_dim,
                               .patch = WAN_PATCH,
                               .max_side = config->max_positions,
                               .max_tokens = MAX_SEQ_LEN};
    struct wan_samples *set = arena_array(&self->arena, 1, sizeof *set);
    const struct clips *clips = &set->clips;
    set->next = self->samples;
    self->samples = set;
    if (clips_open(&set->clips, path, needs, self->wan.stop, error) < 0)
        return NULL;
    set->samples = (struct samples){
        .count = clips->count, .fingerprint = clips->fingerprint, .notes = &clips->notes};
    for (const struct clip_size *size = clips->sizes; size < clips->sizes + clips->count; size++) {
        set->samples.tokens += wan_tokens(*size);
        set->samples.longest = larger(set->samples.longest, wan_tokens(*size));
        self->wan.image_rows = larger(self->wan.image_rows, size->image_rows);
    }
    return &set->samples;
}

/* Multiplications forward and backward, in units of one token's way through a layer's linears. */
static int64_t sample_cost(const struct model *model, const struct samples *samples, int64_t sample)
{
    const struct wan_config *config = &((const struct wan_model *)model)->wan.config;
    struct clip_size size = ((const struct wan_samples *)samples)->clips.sizes[sample];
    double tokens = wan_tokens(size), context = config->text_rows + size.image_rows;
    double linears = 2 * (6.0 * config->dim + 2.0 * config->ffn);
    double others = 7 * tokens * (tokens + context) + 2 * context * config->dim;
    return (int64_t)fmin(tokens + others / linears, INT32_MAX);
}

static size_t working_bytes(const void *model, const struct plan *plan)
{
    return wan_working_bytes(&((const struct wan_model *)model)->wan, plan);
}

static int load(struct model *model, const struct plan *plan, struct error *error)
{
    return wan_load(&((struct wan_model *)model)->wan, plan, error);
}

/* Each clip counts the same, whatever its size. */
static int run(struct model *model, struct samples *samples, const int64_t *chosen, int count,
               struct pass pass, struct tally *tally, struct error *error)
{
    struct wan *wan = &((struct wan_model *)model)->wan;
    for (int i = 0; i < count; i++) {
        struct clip clip;
        struct pass own = {pass.backward, random_at(pass.key, chosen[i])};
        bool queued =
            clips_get(&((struct wan_samples *)samples)->clips, chosen[i], &clip, error) == 0 &&
            wan_run(wan, &clip, own, error) == 0;
        clip_release(&clip);
        if (!queued)
            return -1;
        tally->tokens += wan_tokens(clip.size);
        tally->weight++;
    }
    return family_collect_loss(wan->device, wan->loss, &tally->loss, error);
}

static int read_adapter(const struct model *model, const char *path, float *values,
                        struct error *error)
{
    return wan_adapter_read(model->adapter, path, values, error);
}

static int write_adapter(const struct model *model, const char *folder, const float *values,
                         struct error *error)
{
    return wan_adapter_write(model->adapter, folder, values, error);
}

const struct family wan_family = {
    .lora = {.rank = 32, .alpha = 32, .targets = "attention"},
    .lr = 5e-5,
    .adapter_file = WAN_ADAPTER_FILE,
    .whole_samples = true,
    .open = open_model,
    .close = close_model,
    .fingerprints = fingerprints,
    .open_samples = open_samples,
    .sample_cost = sample_cost,
    .working_bytes = working_bytes,
    .load = load,
    .run = run,
    .read_lora = wan_adapter_read_lora,
    .read_adapter = read_adapter,
    .write_adapter = write_adapter,
};
