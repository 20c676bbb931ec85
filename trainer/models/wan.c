#include "trainer/models/wan.h"

#include <stdlib.h>

const struct wan_projection wan_projections[WAN_PROJECTIONS] = {
    {WAN_QKV, "attn1.to_q", "self_attn.q"},
    {WAN_QKV, "attn1.to_k", "self_attn.k"},
    {WAN_QKV, "attn1.to_v", "self_attn.v"},
    {WAN_OUT, "attn1.to_out.0", "self_attn.o"},
    {WAN_QUERY, "attn2.to_q", "cross_attn.q"},
    {WAN_KV + WAN_TEXT, "attn2.to_k", "cross_attn.k"},
    {WAN_KV + WAN_TEXT, "attn2.to_v", "cross_attn.v"},
    {WAN_KV + WAN_IMAGE, "attn2.add_k_proj", "cross_attn.k_img"},
    {WAN_KV + WAN_IMAGE, "attn2.add_v_proj", "cross_attn.v_img"},
    {WAN_CROSS_OUT, "attn2.to_out.0", "cross_attn.o"},
    {WAN_UP, "ffn.net.0.proj", "ffn.0"},
    {WAN_DOWN, "ffn.net.2", "ffn.2"},
};

struct builder {
    struct wan *wan;
    struct weight_source source;
    bool adapted[WAN_PROJECTIONS];
    struct arena names;
    struct error *error;
};

static bool has_linear(const struct builder *builder, int linear)
{
    return linear != WAN_KV + WAN_IMAGE || builder->wan->config.image_dim;
}

/* A target is any run of whole words of either name: attn1, to_out.0, cross_attn.q, ffn. */
static bool mark_target(void *context, const char *target)
{
    struct builder *builder = context;
    const char *words = arena_printf(&builder->names, ".%s.", target);
    bool known = false;
    for (int i = 0; i < WAN_PROJECTIONS; i++) {
        const struct wan_projection *of = &wan_projections[i];
        const char *spellings =
            arena_printf(&builder->names, ".all. .all-linear. .%s. .%s. .%s.",
                         of->linear < WAN_UP ? "attention" : "mlp", of->name, of->original);
        if (has_linear(builder, of->linear) && strstr(spellings, words))
            known = builder->adapted[i] = true;
    }
    return known;
}

static int mark_targets(struct builder *builder, const char *targets)
{
    static const char choices[] = "attn1, attn2, to_q, to_k, to_v, to_out.0, ffn and such as "
                                  "attn1.to_q (with an image-to-video model, add_k_proj and "
                                  "add_v_proj too)";
    if (lora_mark_targets(targets, mark_target, builder, choices, builder->error) < 0)
        return -1;
    int of_image = 0;
    for (int i = 0; i < WAN_PROJECTIONS; i++)
        of_image += builder->adapted[i] && wan_projections[i].linear == WAN_KV + WAN_IMAGE;
    if (of_image == 1)
        return error_set(builder->error, "adapt both add_k_proj and add_v_proj, or neither: "
                                         "diffusers does not load one alone");
    return 0;
}

static int find(struct builder *builder, const char *prefix, const char *name, int rows,
                int columns, struct host_array *weight)
{
    return builder->source.find(builder->source.context,
                                arena_printf(&builder->names, "%s.%s", prefix, name), rows, columns,
                                weight, builder->error);
}

static int find_vector(struct builder *builder, const char *prefix, const char *name, int length,
                       struct wan_vector *vector)
{
    vector->length = length;
    return find(builder, prefix, name, 0, length, &vector->stored);
}

static int add_part(struct builder *builder, struct linear_spec *spec, const char *module,
                    int outputs, bool adapted)
{
    struct linear_part *part = &spec->parts[spec->part_count++];
    *part = (struct linear_part){.outputs = outputs, .adapted = adapted};
    if (find(builder, module, "weight", outputs, spec->inputs, &part->weight) < 0)
        return -1;
    return find(builder, module, "bias", 0, outputs, &part->bias);
}

static struct adapter_linear *declare_linear(struct builder *builder, const char *prefix,
                                             int linear)
{
    const struct wan_config *config = &builder->wan->config;
    struct linear_spec spec = {.inputs = linear == WAN_DOWN ? config->ffn : config->dim};
    const char *modules[LINEAR_MAX_PARTS] = {0};
    for (int i = 0; i < WAN_PROJECTIONS; i++) {
        if (wan_projections[i].linear != linear)
            continue;
        const char *module =
            arena_printf(&builder->names, "%s.%s", prefix, wan_projections[i].name);
        modules[spec.part_count] = module;
        if (add_part(builder, &spec, module, linear == WAN_UP ? config->ffn : config->dim,
                     builder->adapted[i]) < 0)
            return NULL;
    }
    return adapter_declare(&builder->wan->adapter, spec, modules);
}

static int declare_layer(struct builder *builder, int number)
{
    static const char *const vectors[WAN_VECTORS] = {"attn1.norm_q.weight",
                                                     "attn1.norm_k.weight",
                                                     "norm2.weight",
                                                     "norm2.bias",
                                                     "attn2.norm_q.weight",
                                                     "attn2.norm_k.weight",
                                                     "attn2.norm_added_k.weight"};
    struct wan_layer *layer = &builder->wan->layers[number];
    int dim = builder->wan->config.dim;
    const char *prefix = arena_printf(&builder->names, "blocks.%d", number);
    for (int linear = 0; linear < WAN_LINEARS; linear++)
        if (has_linear(builder, linear) &&
            !(layer->linears[linear] = declare_linear(builder, prefix, linear)))
            return -1;
    for (int i = 0; i < WAN_KEY_NORM + wan_contexts(builder->wan); i++)
        if (find_vector(builder, prefix, vectors[i], dim, &layer->vectors[i]) < 0)
            return -1;
    return find(builder, prefix, "scale_shift_table", 1, WAN_LAYER_ROWS * dim, &layer->table);
}

static int declare_outer(struct builder *builder)
{
    struct wan *wan = builder->wan;
    const struct wan_config *config = &wan->config;
    int dim = config->dim, image = config->image_dim;
    const struct {
        const char *module;
        int inputs, outputs;
    } linears[WAN_OUTER_LINEARS] = {
        {"patch_embedding", WAN_PATCH_AREA * wan_input_channels(config), dim},
        {"condition_embedder.time_embedder.linear_1", config->time_dim, dim},
        {"condition_embedder.time_embedder.linear_2", dim, dim},
        {"condition_embedder.time_proj", dim, WAN_LAYER_ROWS * dim},
        {"condition_embedder.text_embedder.linear_1", config->text_dim, dim},
        {"condition_embedder.text_embedder.linear_2", dim, dim},
        {"condition_embedder.image_embedder.ff.net.0.proj", image, image},
        {"condition_embedder.image_embedder.ff.net.2", image, dim},
        {"proj_out", dim, WAN_PATCH_AREA * config->channels},
    };
    for (int i = 0; i < WAN_OUTER_LINEARS; i++) {
        struct linear_spec spec = {.inputs = linears[i].inputs, .exact = true};
        if (!spec.inputs)
            continue;
        if (add_part(builder, &spec, linears[i].module, linears[i].outputs, false) < 0)
            return -1;
        wan->outer[i] = adapter_declare(&wan->adapter, spec, &linears[i].module);
    }
    return builder->source.find(builder->source.context, "scale_shift_table", 1,
                                WAN_HEAD_ROWS * dim, &wan->head_table, builder->error);
}

static int find_image_norms(struct builder *builder)
{
    static const char *const names[WAN_IMAGE_VECTORS] = {"norm1.weight", "norm1.bias",
                                                         "norm2.weight", "norm2.bias"};
    const struct wan_config *config = &builder->wan->config;
    for (int i = 0; config->image_dim && i < WAN_IMAGE_VECTORS; i++)
        if (find_vector(builder, "condition_embedder.image_embedder", names[i],
                        i < WAN_OUT_SCALE ? config->image_dim : config->dim,
                        &builder->wan->image_vectors[i]) < 0)
            return -1;
    return 0;
}

int wan_declare(struct wan *wan, struct lora lora, struct weight_source source, struct error *error)
{
    wan->adapter = (struct adapter){.device = wan->device, .lora = lora};
    wan->layers = xcalloc(wan->config.layers, sizeof *wan->layers);
    struct builder builder = {.wan = wan, .source = source, .error = error};
    bool found = mark_targets(&builder, lora.targets) == 0 && declare_outer(&builder) == 0 &&
                 find_image_norms(&builder) == 0;
    for (int number = 0; found && number < wan->config.layers; number++)
        found = declare_layer(&builder, number) == 0;
    arena_free(&builder.names);
    return found ? 0 : -1;
}

void wan_free(struct wan *wan)
{
    if (!wan->layers)
        return;
    adapter_free(&wan->adapter);
    wan->device->ops->release(wan->device, wan->memory);
    free(wan->host_memory);
    free(wan->layers);
}
