/* What a Llama keeps on the device, measured for the plan and then taken in one piece. */
#include <stdlib.h>

#include "trainer/models/llama.h"
#include "trainer/ops/block.h"
#include "trainer/ops/head.h"

static int positions_of(const struct llama *llama, const struct plan *plan)
{
    return larger(plan->longest, llama->cache_positions);
}

/* All layers have the same shapes. */
static const struct linear_spec *spec_of(const struct llama *llama, int linear)
{
    return &llama->layers[0].linears[linear]->spec;
}

static int spare_columns(const struct llama *llama)
{
    int spare = llama->head->needs.spare_columns;
    for (int linear = 0; linear < LLAMA_LINEARS; linear++)
        spare = larger(spare, llama->layers[0].linears[linear]->needs.spare_columns);
    return spare;
}

static struct llama_kept cut_kept(const struct llama *llama, struct block *block, int rows)
{
    const struct llama_config *config = &llama->config;
    struct llama_kept kept;
    kept.qkv = block_matrix(block, rows, linear_outputs(spec_of(llama, LLAMA_QKV)), 0);
    kept.attended =
        block_matrix(block, rows, spec_of(llama, LLAMA_OUT)->inputs, spare_columns(llama));
    kept.middle = block_matrix(block, rows, config->hidden, 0);
    kept.gate_up = block_matrix(block, rows, 2 * config->ffn, spare_columns(llama));
    kept.statistics = block_array(block, (size_t)rows * config->heads, sizeof(float));
    return kept;
}

static void cut_layers(struct llama *llama, struct block *block, const struct plan *plan)
{
    const struct llama_config *config = &llama->config;
    int sharing = llama->cache_positions ? config->layers : plan->recomputed;
    for (int number = 0; number < config->layers; number++) {
        struct llama_layer *layer = &llama->layers[number];
        layer->attention_norm.weight = block_array(block, config->hidden, sizeof(float));
        layer->mlp_norm.weight = block_array(block, config->hidden, sizeof(float));
        layer->input = block_matrix(block, plan->rows, config->hidden, 0);
        for (int linear = 0; linear < LLAMA_LINEARS; linear++)
            layer->low[linear] =
                block_matrix(block, plan->rows, linear_low_columns(spec_of(llama, linear)), 0);
        bool shares = number > 0 && number <= sharing;
        layer->kept = shares ? llama->layers[0].kept : cut_kept(llama, block, plan->rows);
        layer->cache = block_matrix(block, llama->cache_positions,
                                    2 * config->kv_heads * config->head_size, 0);
    }
}

static void cut_inputs(struct llama_inputs *inputs, struct block *block, const struct plan *plan)
{
    inputs->tokens = block_array(block, plan->rows, sizeof(int32_t));
    inputs->positions = block_array(block, plan->rows, sizeof(int32_t));
    inputs->starts = block_array(block, plan->samples + 1, sizeof(int32_t));
    inputs->key_starts = block_array(block, 2, sizeof(int32_t));
    inputs->picks = block_array(block, plan->rows, sizeof(int32_t));
    inputs->targets = block_array(block, plan->rows, sizeof(int32_t));
    inputs->places = block_array(block, plan->rows, sizeof(int32_t));
    inputs->row_keys = block_array(block, plan->rows, sizeof(uint64_t));
    inputs->picked_keys = block_array(block, plan->rows, sizeof(uint64_t));
}

/* Returns the size. */
static size_t cut_all(struct llama *llama, const struct plan *plan, void *memory)
{
    const struct llama_config *config = &llama->config;
    struct block block = {llama->device, (uintptr_t)memory};
    int rows = plan->rows, spare = spare_columns(llama);
    llama->loss = block_array(&block, 1, sizeof(double));
    llama->final_norm.weight = block_array(&block, config->hidden, sizeof(float));
    llama->rope_table =
        block_array(&block, (size_t)positions_of(llama, plan) * config->head_size, sizeof(float));
    cut_inputs(&llama->inputs, &block, plan);
    llama->normed = block_matrix(&block, rows, config->hidden, spare);
    llama->branch = block_matrix(&block, rows, config->hidden, spare);
    llama->activated = block_matrix(&block, rows, config->ffn, spare);
    llama->last = block_matrix(&block, rows, config->hidden, 0);
    llama->logits = block_matrix(&block, head_room_rows(llama->device, plan->logit_rows),
                                 config->vocabulary, llama->head->needs.spare_columns);
    llama->d_sum = block_matrix(&block, rows, config->hidden, spare);
    llama->d_attended = block_matrix(&block, rows, spec_of(llama, LLAMA_OUT)->inputs, 0);
    llama->d_qkv = block_matrix(&block, rows, linear_outputs(spec_of(llama, LLAMA_QKV)), spare);
    cut_layers(llama, &block, plan);
    return block.next - (uintptr_t)memory;
}

static struct workload workload_of(const struct llama *llama, const struct plan *plan)
{
    struct workload workload = {.rows = plan->rows,
                                .segments = plan->samples,
                                .longest = positions_of(llama, plan),
                                .heads = llama->config.heads,
                                .kv_heads = llama->config.kv_heads,
                                .head_size = llama->config.head_size,
                                .causal = true,
                                .dropout = llama->adapter.lora.dropout > 0,
                                .logit_rows = plan->logit_rows,
                                .vocabulary = llama->config.vocabulary,
                                .logit_inputs = llama->config.hidden};
    for (int linear = 0; linear < LLAMA_LINEARS; linear++)
        workload_cover(&workload, spec_of(llama, linear));
    return workload;
}

size_t llama_working_bytes(const struct llama *llama, const struct plan *plan)
{
    struct llama trial = *llama;
    trial.layers = xcalloc(llama->config.layers, sizeof *trial.layers);
    trial.layers[0] = llama->layers[0];
    size_t bytes = cut_all(&trial, plan, NULL);
    free(trial.layers);
    struct workload workload = workload_of(llama, plan);
    return bytes + llama->device->ops->workspace_bytes(llama->device, &workload);
}

static size_t working_bytes(const void *llama, const struct plan *plan)
{
    return llama_working_bytes(llama, plan);
}

int llama_plan(const struct llama *llama, int rows, int threads, struct plan *plan,
               struct error *error)
{
    const double shapes = 3; /* a prompt's whole pieces, its last, and one token */
    struct plan_request request = {.longest = rows,
                                   .samples = 1,
                                   .layers = llama->config.layers,
                                   .fixed_bytes = adapter_load_bytes(&llama->adapter),
                                   .working_bytes = working_bytes,
                                   .model = llama,
                                   .ulimit = plan_find_ulimit(&llama->adapter, threads, shapes)};
    return plan_make(llama->device, &request, plan, error);
}

static void upload_norm(const struct llama *llama, const struct llama_norm *norm)
{
    weights_upload(llama->device, norm->weight, norm->stored, llama->config.hidden);
}

static void upload_constants(const struct llama *llama)
{
    upload_norm(llama, &llama->final_norm);
    for (int number = 0; number < llama->config.layers; number++) {
        upload_norm(llama, &llama->layers[number].attention_norm);
        upload_norm(llama, &llama->layers[number].mlp_norm);
    }
    int positions = positions_of(llama, &llama->plan);
    size_t count = (size_t)positions * llama->config.head_size;
    float *table = xcalloc(count, sizeof *table);
    llama_rope_table(&llama->config, positions, table);
    llama->device->ops->upload(llama->device, llama->rope_table, table, count * sizeof *table);
    free(table);
}

int llama_load(struct llama *llama, const struct plan *plan, struct error *error)
{
    struct device *device = llama->device;
    struct workload workload = workload_of(llama, plan);
    llama->plan = *plan;
    if (device->ops->reserve(device, &workload, error) < 0 ||
        adapter_load(&llama->adapter, llama->stop, error) < 0 ||
        !(llama->memory = device->ops->allocate(device, cut_all(llama, plan, NULL), error)))
        return -1;
    cut_all(llama, plan, llama->memory);
    upload_constants(llama);
    return 0;
}
