/* A Wan's buffers, sized for the plan and then taken in one piece. */
#include <stdlib.h>

#include "trainer/models/wan.h"
#include "trainer/ops/block.h"

struct cutter {
    struct block block;
    const struct wan *wan;
    int tokens, spare;
};

static struct cutter cutter_at(const struct wan *wan, const struct plan *plan, void *memory)
{
    struct cutter cutter = {{wan->device, (uintptr_t)memory}, wan, plan->longest, 0};
    for (const struct adapter_linear *linear = wan->adapter.first; linear; linear = linear->next)
        cutter.spare = larger(cutter.spare, linear->needs.spare_columns);
    return cutter;
}

static int context_rows(const struct wan *wan, int context)
{
    return context == WAN_TEXT ? wan->config.text_rows : wan->image_rows;
}

static int most_context_rows(const struct wan *wan)
{
    return larger(wan->config.text_rows, wan->image_rows);
}

static struct matrix cut_plain(struct cutter *cutter, int rows, int columns)
{
    return block_matrix(&cutter->block, rows, columns, 0);
}

/* One that a linear may read. */
static struct matrix cut_roomy(struct cutter *cutter, int rows, int columns)
{
    return block_matrix(&cutter->block, rows, columns, cutter->spare);
}

static float *cut_floats(struct cutter *cutter, size_t rows, size_t columns)
{
    return block_array(&cutter->block, rows * columns, sizeof(float));
}

static void cut_vectors(struct cutter *cutter, struct wan_vector *vectors, int count)
{
    for (int i = 0; i < count; i++)
        vectors[i].values = cut_floats(cutter, 1, vectors[i].length);
}

static struct wan_attended cut_attended(struct cutter *cutter)
{
    struct wan_attended attended = {cut_roomy(cutter, cutter->tokens, cutter->wan->config.dim),
                                    NULL};
    attended.statistics = cut_floats(cutter, cutter->tokens, cutter->wan->config.heads);
    return attended;
}

static struct wan_kept cut_kept(struct cutter *cutter)
{
    const struct wan *wan = cutter->wan;
    int tokens = cutter->tokens, dim = wan->config.dim;
    struct wan_kept kept = {.qkv = cut_plain(cutter, tokens, 3 * dim)};
    kept.after_self = cut_plain(cutter, tokens, dim);
    kept.query = cut_plain(cutter, tokens, dim);
    for (int context = 0; context < wan_contexts(wan); context++) {
        kept.kv[context] = cut_plain(cutter, context_rows(wan, context), 2 * dim);
        kept.cross[context] = cut_attended(cutter);
    }
    kept.after_cross = cut_plain(cutter, tokens, dim);
    kept.up = cut_roomy(cutter, tokens, wan->config.ffn);
    return kept;
}

static void cut_layers(struct cutter *cutter, struct wan_layer *layers, const struct plan *plan)
{
    const struct wan *wan = cutter->wan;
    for (int number = 0; number < wan->config.layers; number++) {
        struct wan_layer *layer = &layers[number];
        cut_vectors(cutter, layer->vectors, WAN_VECTORS);
        layer->input = cut_plain(cutter, cutter->tokens, wan->config.dim);
        for (int linear = 0; linear < WAN_LINEARS; linear++) {
            bool of_context = linear >= WAN_KV && linear < WAN_KV + WAN_CONTEXTS;
            int rows = of_context ? context_rows(wan, linear - WAN_KV) : cutter->tokens;
            if (layer->linears[linear])
                layer->low[linear] =
                    cut_plain(cutter, rows, linear_low_columns(&layer->linears[linear]->spec));
        }
        layer->self =
            number > 0 && number <= plan->reattended ? layers->self : cut_attended(cutter);
        layer->kept = number > 0 && number <= plan->recomputed ? layers->kept : cut_kept(cutter);
    }
}

static void cut_input(struct cutter *cutter, struct wan_input *input)
{
    const struct wan *wan = cutter->wan;
    const struct wan_config *config = &wan->config;
    int tokens = cutter->tokens;
    input->patches = cut_roomy(cutter, tokens, WAN_PATCH_AREA * wan_input_channels(config));
    input->time = cut_roomy(cutter, 1, config->time_dim);
    input->text = cut_roomy(cutter, config->text_rows, config->text_dim);
    input->image = cut_roomy(cutter, wan->image_rows, config->image_dim);
    input->targets = cut_floats(cutter, tokens, (size_t)WAN_PATCH_AREA * config->channels);
    input->turns = cut_floats(cutter, tokens, config->head_size);
    input->row_keys =
        block_array(&cutter->block, larger(tokens, most_context_rows(wan)), sizeof(uint64_t));
}

/* Returns the size. */
static size_t cut_host(struct wan *wan, const struct plan *plan, void *memory)
{
    struct cutter cutter = cutter_at(wan, plan, memory);
    cut_input(&cutter, &wan->staged);
    wan->tables = cut_floats(&cutter, 1, wan_modulation_length(&wan->config));
    wan->staged_modulation = cut_floats(&cutter, 1, wan_modulation_length(&wan->config));
    return cutter.block.next - (uintptr_t)memory;
}

static void cut_embedders(struct cutter *cutter, struct wan *wan)
{
    int dim = wan->config.dim;
    wan->modulation = cut_floats(cutter, 1, wan_modulation_length(&wan->config));
    wan->time = cut_plain(cutter, 1, (WAN_LAYER_ROWS + 1) * dim);
    wan->time_hidden = cut_roomy(cutter, 1, dim);
    wan->image_hidden = cut_roomy(cutter, wan->image_rows, wan->config.image_dim);
    cut_vectors(cutter, wan->image_vectors, WAN_IMAGE_VECTORS);
    for (int context = 0; context < wan_contexts(wan); context++)
        wan->contexts[context] = cut_roomy(cutter, context_rows(wan, context), dim);
}

/* Returns the size. */
static size_t cut_device(struct wan *wan, const struct plan *plan, void *memory)
{
    struct cutter cutter = cutter_at(wan, plan, memory);
    int tokens = cutter.tokens, dim = wan->config.dim;
    wan->loss = block_array(&cutter.block, 1, sizeof(double));
    wan->starts = block_array(&cutter.block, 1 + WAN_CONTEXTS, 2 * sizeof(int32_t));
    cut_input(&cutter, &wan->input);
    cut_embedders(&cutter, wan);
    wan->normed = cut_roomy(&cutter, tokens, dim);
    wan->branch = cut_plain(&cutter, tokens, dim);
    wan->qk = cut_plain(&cutter, tokens, 2 * dim);
    wan->keys = cut_roomy(&cutter, most_context_rows(wan), dim);
    wan->activated = cut_roomy(&cutter, tokens, wan->config.ffn);
    wan->last = cut_plain(&cutter, tokens, dim);
    wan->predicted = cut_roomy(&cutter, tokens, WAN_PATCH_AREA * wan->config.channels);
    wan->d_sum = cut_roomy(&cutter, tokens, dim);
    wan->d_branch = cut_roomy(&cutter, tokens, dim);
    wan->d_qkv = cut_roomy(&cutter, tokens, 3 * dim);
    wan->d_kv = cut_roomy(&cutter, most_context_rows(wan), 2 * dim);
    cut_layers(&cutter, wan->layers, plan);
    return cutter.block.next - (uintptr_t)memory;
}

static struct workload workload_of(const struct wan *wan, const struct plan *plan)
{
    int rows = larger(plan->longest, most_context_rows(wan));
    struct workload workload = {.rows = rows,
                                .segments = 1,
                                .longest = rows,
                                .heads = wan->config.heads,
                                .kv_heads = wan->config.heads,
                                .head_size = wan->config.head_size,
                                .dropout = wan->adapter.lora.dropout > 0};
    for (int linear = 0; linear < WAN_LINEARS; linear++)
        if (wan->layers->linears[linear])
            workload_cover(&workload, &wan->layers->linears[linear]->spec);
    return workload;
}

/* The host's part is counted too, since on a CPU it is the same memory, and it is small. */
size_t wan_working_bytes(const struct wan *wan, const struct plan *plan)
{
    struct wan trial = *wan;
    trial.layers = xcalloc(wan->config.layers, sizeof *trial.layers);
    memcpy(trial.layers, wan->layers, wan->config.layers * sizeof *trial.layers);
    size_t bytes = cut_device(&trial, plan, NULL) + cut_host(&trial, plan, NULL);
    free(trial.layers);
    struct workload workload = workload_of(wan, plan);
    return bytes + wan->device->ops->workspace_bytes(wan->device, &workload);
}

static void upload_vectors(const struct wan *wan, const struct wan_vector *vectors, int count)
{
    for (int i = 0; i < count; i++)
        if (vectors[i].length)
            weights_upload(wan->device, vectors[i].values, vectors[i].stored, vectors[i].length);
}

static void load_constants(const struct wan *wan)
{
    size_t dim = wan->config.dim;
    float *next = wan->tables;
    upload_vectors(wan, wan->image_vectors, WAN_IMAGE_VECTORS);
    for (int number = 0; number < wan->config.layers; number++, next += WAN_LAYER_ROWS * dim) {
        upload_vectors(wan, wan->layers[number].vectors, WAN_VECTORS);
        weights_widen(wan->layers[number].table, WAN_LAYER_ROWS * dim, next);
    }
    weights_widen(wan->head_table, WAN_HEAD_ROWS * dim, next);
    for (size_t i = 0; i < wan_modulation_length(&wan->config); i++)
        wan->tables[i] += (float)(i / dim % WAN_PART_ROWS == WAN_SCALE);
}

int wan_load(struct wan *wan, const struct plan *plan, struct error *error)
{
    struct device *device = wan->device;
    struct workload workload = workload_of(wan, plan);
    wan->plan = *plan;
    if (!(wan->host_memory = calloc(1, cut_host(wan, plan, NULL))))
        return error_set(error, "out of host memory for a clip");
    if (device->ops->reserve(device, &workload, error) < 0 ||
        adapter_load(&wan->adapter, wan->stop, error) < 0 ||
        !(wan->memory = device->ops->allocate(device, cut_device(wan, plan, NULL), error)))
        return -1;
    cut_host(wan, plan, wan->host_memory);
    cut_device(wan, plan, wan->memory);
    load_constants(wan);
    return 0;
}
