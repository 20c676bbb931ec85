#include "trainer/models/llama.h"

#include <stdlib.h>

enum { PROJECTION_COUNT = 7 };

static const struct projection {
    int linear;
    const char *block, *group, *name, *short_name;
} projections[PROJECTION_COUNT] = {
    {LLAMA_QKV, "self_attn", "attention", "q_proj", "q"},
    {LLAMA_QKV, "self_attn", "attention", "k_proj", "k"},
    {LLAMA_QKV, "self_attn", "attention", "v_proj", "v"},
    {LLAMA_OUT, "self_attn", "attention", "o_proj", "o"},
    {LLAMA_GATE_UP, "mlp", "mlp", "gate_proj", "gate"},
    {LLAMA_GATE_UP, "mlp", "mlp", "up_proj", "up"},
    {LLAMA_DOWN, "mlp", "mlp", "down_proj", "down"},
};

struct builder {
    struct llama *llama;
    struct weight_source source;
    bool adapted[PROJECTION_COUNT];
    struct arena names;
    struct error *error;
};

static bool mark_target(void *context, const char *target)
{
    struct builder *builder = context;
    bool known = false;
    for (int i = 0; i < PROJECTION_COUNT; i++) {
        const struct projection *of = &projections[i];
        const char *spellings[] = {"all", "all-linear", of->group, of->name, of->short_name};
        for (size_t s = 0; s < COUNT_OF(spellings); s++)
            if (strcmp(target, spellings[s]) == 0)
                known = builder->adapted[i] = true;
    }
    return known;
}

static int find(struct builder *builder, const char *module, const char *kind, int rows,
                int columns, struct host_array *weight)
{
    const char *name = arena_printf(&builder->names, "%s.%s", module, kind);
    return builder->source.find(builder->source.context, name, rows, columns, weight,
                                builder->error);
}

static int find_norm(struct builder *builder, const char *prefix, const char *name,
                     struct llama_norm *norm)
{
    return find(builder, arena_printf(&builder->names, "%s.%s", prefix, name), "weight", 0,
                builder->llama->config.hidden, &norm->stored);
}

static struct adapter_linear *declare_linear(struct builder *builder, const char *prefix,
                                             int linear)
{
    const struct llama_config *config = &builder->llama->config;
    int queries = config->heads * config->head_size, keys = config->kv_heads * config->head_size;
    const int inputs[LLAMA_LINEARS] = {config->hidden, queries, config->hidden, config->ffn};
    const int outputs[PROJECTION_COUNT] = {queries,     keys,        keys,          config->hidden,
                                           config->ffn, config->ffn, config->hidden};
    bool biased = linear < LLAMA_GATE_UP ? config->attention_bias : config->mlp_bias;
    struct linear_spec spec = {.inputs = inputs[linear]};
    const char *modules[LINEAR_MAX_PARTS] = {0};
    for (int i = 0; i < PROJECTION_COUNT; i++) {
        if (projections[i].linear != linear)
            continue;
        const char *module = arena_printf(&builder->names, "%s.%s.%s", prefix, projections[i].block,
                                          projections[i].name);
        modules[spec.part_count] = module;
        struct linear_part *part = &spec.parts[spec.part_count++];
        *part = (struct linear_part){.outputs = outputs[i], .adapted = builder->adapted[i]};
        if (find(builder, module, "weight", outputs[i], spec.inputs, &part->weight) < 0 ||
            (biased && find(builder, module, "bias", 0, outputs[i], &part->bias) < 0))
            return NULL;
    }
    return adapter_declare(&builder->llama->adapter, spec, modules);
}

static int declare_layer(struct builder *builder, int number)
{
    struct llama_layer *layer = &builder->llama->layers[number];
    const char *prefix = arena_printf(&builder->names, "model.layers.%d", number);
    for (int linear = 0; linear < LLAMA_LINEARS; linear++)
        if (!(layer->linears[linear] = declare_linear(builder, prefix, linear)))
            return -1;
    if (find_norm(builder, prefix, "input_layernorm", &layer->attention_norm) < 0)
        return -1;
    return find_norm(builder, prefix, "post_attention_layernorm", &layer->mlp_norm);
}

static struct adapter_linear *declare_table(struct builder *builder, const char *module,
                                            bool lookup_only)
{
    const struct llama_config *config = &builder->llama->config;
    struct linear_spec spec = {.inputs = config->hidden,
                               .part_count = 1,
                               .parts = {{.outputs = config->vocabulary}},
                               .exact = true,
                               .lookup_only = lookup_only};
    if (find(builder, module, "weight", config->vocabulary, spec.inputs, &spec.parts[0].weight) < 0)
        return NULL;
    return adapter_declare(&builder->llama->adapter, spec, &module);
}

static int declare_all(struct builder *builder, const char *targets)
{
    static const char choices[] =
        "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj";
    struct llama *llama = builder->llama;
    bool tied = llama->config.tied;
    if (lora_mark_targets(targets, mark_target, builder, choices, builder->error) < 0 ||
        !(llama->embedding = declare_table(builder, "model.embed_tokens", !tied)))
        return -1;
    for (int number = 0; number < llama->config.layers; number++)
        if (declare_layer(builder, number) < 0)
            return -1;
    llama->head = tied ? llama->embedding : declare_table(builder, "lm_head", false);
    return llama->head ? find_norm(builder, "model", "norm", &llama->final_norm) : -1;
}

int llama_declare(struct llama *llama, struct lora lora, struct weight_source source,
                  struct error *error)
{
    llama->adapter = (struct adapter){.device = llama->device, .lora = lora};
    llama->layers = xcalloc(llama->config.layers, sizeof *llama->layers);
    struct builder builder = {.llama = llama, .source = source, .error = error};
    int result = declare_all(&builder, lora.targets);
    arena_free(&builder.names);
    return result;
}

void llama_free(struct llama *llama)
{
    if (!llama->layers)
        return;
    adapter_free(&llama->adapter);
    llama->device->ops->release(llama->device, llama->memory);
    free(llama->layers);
}
