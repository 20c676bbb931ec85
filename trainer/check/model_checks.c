/* Tiny whole models: their losses and gradients, and a Llama's cached generation. */
#include "trainer/check/checks.h"
#include "trainer/check/random_llama.h"
#include "trainer/check/random_wan.h"
#include "trainer/ops/reference.h"

enum { LONGEST = 17, ROWS = 31, PROMPT = 11 };
static const int lengths[] = {LONGEST, 5, 9};
static const volatile int never;
/* Much of a random model's loss is there whatever it computes. */
static const double loss_weight = 4;

static const struct llama_config tiny = {.hidden = 48,
                                         .ffn = 80,
                                         .layers = 3,
                                         .heads = 2,
                                         .kv_heads = 1,
                                         .head_size = 32,
                                         .vocabulary = 67,
                                         .epsilon = 1e-5f,
                                         .theta = 100};

struct model_shape {
    struct lora lora;
    bool tied;
    int recomputed, cache_positions;
};

static int load(struct random_llama *model, struct device *device, const struct model_shape *shape,
                struct error *error)
{
    struct llama_config config = tiny;
    config.tied = shape->tied;
    struct plan plan = {.longest = LONGEST,
                        .samples = COUNT_OF(lengths),
                        .rows = ROWS,
                        .logit_rows = 8,
                        .recomputed = shape->recomputed};
    if (random_llama_open(model, device, &config, shape->lora, &never, error) < 0)
        return -1;
    model->llama.cache_positions = shape->cache_positions;
    random_llama_pack(model, lengths, COUNT_OF(lengths), 2);
    return random_llama_load(model, &plan, error);
}

static int find_loss(struct random_llama *model, bool backward, double *loss, struct error *error)
{
    *loss = 0;
    if (llama_run(&model->llama, &model->batch, (struct pass){backward, 1}, error) < 0)
        return -1;
    return llama_collect_loss(&model->llama, loss, error);
}

static void keep_training(struct rig *rig, const struct adapter *adapter, double loss)
{
    *rig_keep(rig, "the loss", 1) = (float)loss;
    rig->results[rig->result_count - 1].size_weight = loss_weight;
    rig_keep_floats(rig, "the whole gradient", adapter->gradients, adapter->length);
    for (size_t t = 0; t < adapter->tensor_count; t++) {
        const struct adapter_tensor *tensor = &adapter->tensors[t];
        rig_keep_floats(rig, tensor->module, adapter->gradients + tensor->at,
                        (size_t)tensor->rows * tensor->columns);
        rig->results[rig->result_count - 1].size_weight = 0;
    }
}

static void check_training(struct rig *rig, const void *argument)
{
    struct random_llama model;
    struct model_shape shape = *(const struct model_shape *)argument;
    if (rig->ops ==
        &reference_backend) /* the reference keeps everything, and so checks recomputation */
        shape.recomputed = 0;
    double loss;
    if (rig_ok(rig, load(&model, rig->device, &shape, &rig->error)) &&
        rig_ok(rig, find_loss(&model, true, &loss, &rig->error)))
        keep_training(rig, &model.llama.adapter, loss);
    random_llama_close(&model);
}

/* The reference reads the text whole, and so checks the cache. */
static void check_generation(struct rig *rig, const void *argument)
{
    struct random_llama model;
    bool ready = rig_ok(rig, load(&model, rig->device, argument, &rig->error));
    for (int past = 0, end = PROMPT; ready && end <= LONGEST; past = end++) {
        int first = rig->ops == &reference_backend ? 0 : past;
        float *logits = rig_keep(rig, "logits", tiny.vocabulary);
        ready = rig_ok(rig, llama_extend(&model.llama, model.batch.tokens + first, end - first,
                                         first, logits, &rig->error));
    }
    random_llama_close(&model);
}

static const struct wan_config tiny_wan = {.dim = 64,
                                           .ffn = 80,
                                           .layers = 3,
                                           .heads = 2,
                                           .head_size = 32,
                                           .channels = 4,
                                           .text_dim = 48,
                                           .text_rows = 24,
                                           .time_dim = 32,
                                           .epsilon = 1e-6f};

struct wan_shape {
    struct lora lora;
    int image_dim, recomputed, reattended;
};

static void check_wan(struct rig *rig, const void *argument)
{
    const struct wan_shape *shape = argument;
    struct wan_config config = tiny_wan;
    config.image_dim = shape->image_dim;
    struct clip_size size = {
        .frames = 3, .height = 6, .width = 10, .text_rows = 17, .image_rows = 13};
    struct plan plan = {.longest = wan_tokens(size)};
    if (rig->ops != &reference_backend) {
        plan.recomputed = shape->recomputed;
        plan.reattended = shape->reattended;
    }
    struct random_wan model;
    double loss = 0;
    if (rig_ok(rig, random_wan_open(&model, rig->device, &config, shape->lora, size, &never,
                                    &rig->error)) &&
        rig_ok(rig, random_wan_load(&model, &plan, &rig->error)) &&
        rig_ok(rig, random_wan_run(&model, 1, (struct pass){true, 1}, &loss, &rig->error)))
        keep_training(rig, &model.wan.adapter, loss);
    random_wan_close(&model);
}

#define WAN(...) check_wan, &(const struct wan_shape){__VA_ARGS__}, EXACT_AS_MODEL
#define MODEL(check, ...) check, &(const struct model_shape){__VA_ARGS__}, EXACT_AS_MODEL

const struct check model_checks[] = {
    {"tiny Llama", MODEL(check_training, .lora = {16, 32, 0, "all"}), true},
    {"tiny Llama, tied, dropout, recomputed",
     MODEL(check_training, .lora = {3, 8, 0.2, "q,v,up"}, .tied = true, .recomputed = 2), false},
    {"tiny Llama, generating",
     MODEL(check_generation, .lora = {8, 16, 0, "all"}, .cache_positions = LONGEST), false},
    {"tiny Wan", WAN(.lora = {4, 8, 0, "attention"}), true},
    {"tiny Wan I2V, dropout, recomputed",
     WAN(.lora = {3, 8, 0.2, "all"}, .image_dim = 32, .recomputed = 2, .reattended = 1), false},
    {0},
};

static const double nudge = 2e-3, gradient_tolerance = 5e-3;

/* Moves a tensor of the reference device along a direction of random signs. */
static void move(const struct adapter *adapter, const struct adapter_tensor *tensor,
                 double distance)
{
    for (size_t i = tensor->at; i < tensor->at + (size_t)tensor->rows * tensor->columns; i++)
        adapter->values[i] += (float)(random_at(0, i) & 1 ? distance : -distance);
}

static int check_tensor(struct random_llama *model, const struct adapter_tensor *tensor,
                        double *worst, struct error *error)
{
    const struct adapter *adapter = &model->llama.adapter;
    double slope = 0, squares = 0, above, below;
    for (size_t i = tensor->at; i < tensor->at + (size_t)tensor->rows * tensor->columns; i++) {
        slope += random_at(0, i) & 1 ? adapter->gradients[i] : -adapter->gradients[i];
        squares += adapter->gradients[i] * adapter->gradients[i];
    }
    move(adapter, tensor, nudge);
    int result = find_loss(model, false, &above, error);
    move(adapter, tensor, -2 * nudge);
    if (result < 0 || find_loss(model, false, &below, error) < 0)
        return -1;
    move(adapter, tensor, nudge);
    double off = fabs((above - below) / (2 * nudge) - slope) / sqrt(squares);
    *worst = fmax(*worst, off);
    return off <= gradient_tolerance
               ? 0
               : error_set(error, "the gradient of %s is off by %.2g", tensor->module, off);
}

int check_gradient(struct device *reference, double *worst, struct error *error)
{
    struct random_llama model;
    double loss;
    int result = load(&model, reference, &(struct model_shape){.lora = {4, 8, 0, "all"}}, error);
    if (result == 0)
        result = find_loss(&model, true, &loss, error);
    for (size_t t = 0; result == 0 && t < model.llama.adapter.tensor_count; t++)
        result = check_tensor(&model, &model.llama.adapter.tensors[t], worst, error);
    random_llama_close(&model);
    return result;
}
