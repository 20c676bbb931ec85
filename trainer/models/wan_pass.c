/* The forward and backward passes of a Wan. Only the results of products are kept between the two:
 * each norm and GELU makes its output again on the way back. */
#include <stdlib.h>

#include "trainer/models/wan.h"
#include "trainer/ops/block.h"

/* One clip on its way through the network. */
struct flow {
    struct wan *wan;
    struct device *device;
    const struct backend *ops;
    int dim, tokens;
    int32_t starts[1 + WAN_CONTEXTS][2]; /* as in struct wan */
    const uint64_t *row_keys;
};

/* The parts of a layer that the time modulates. The head counts as the first of a layer past the
 * last. */
enum { SELF_PART, FFN_PART };

static const struct matrix nothing;
static const float image_epsilon = 1e-5f;

static struct matrix first_rows(struct matrix matrix, int rows)
{
    matrix.rows = rows;
    return matrix;
}

/* The part of a buffer that this clip fills. */
static struct matrix used(const struct flow *flow, struct matrix matrix)
{
    return first_rows(matrix, flow->tokens);
}

static struct matrix used_by(const struct flow *flow, int context, struct matrix matrix)
{
    return first_rows(matrix, flow->starts[1 + context][1]);
}

/* Number `at` of several matrices of the model's width that lie side by side. */
static struct matrix band(const struct flow *flow, struct matrix matrix, int at)
{
    return matrix_columns(flow->device, matrix, at * flow->dim, flow->dim);
}

static const float *modulation(const struct flow *flow, const struct wan_layer *layer, int part,
                               int row)
{
    size_t first = (size_t)(layer - flow->wan->layers) * WAN_LAYER_ROWS;
    return flow->wan->modulation + (first + (size_t)part * WAN_PART_ROWS + row) * flow->dim;
}

static struct layer_norm modulated_norm(const struct flow *flow, const struct wan_layer *layer,
                                        int part)
{
    return (struct layer_norm){modulation(flow, layer, part, WAN_SCALE),
                               modulation(flow, layer, part, WAN_SHIFT), flow->wan->config.epsilon};
}

static struct layer_norm cross_norm(const struct flow *flow, const struct wan_layer *layer)
{
    return (struct layer_norm){layer->vectors[WAN_CROSS_SCALE].values,
                               layer->vectors[WAN_CROSS_SHIFT].values, flow->wan->config.epsilon};
}

static struct qk_norm qk_norm_of(const struct flow *flow, const struct wan_layer *layer, int vector)
{
    const struct wan *wan = flow->wan;
    bool turned = vector == WAN_Q_NORM || vector == WAN_K_NORM;
    return (struct qk_norm){layer->vectors[vector].values, wan->config.epsilon,
                            wan->config.head_size, turned ? wan->input.turns : NULL};
}

/* sum = x + gate * `branch`, and its norm goes to `normed`. */
static void join(const struct flow *flow, struct matrix x, const float *gate,
                 struct layer_norm norm, struct matrix sum)
{
    flow->ops->layer_norm_forward(flow->device, used(flow, x), used(flow, flow->wan->branch), gate,
                                  norm, used(flow, sum), used(flow, flow->wan->normed));
}

/* From the gradient in `normed` to `d_sum` and, past a gate, to `d_branch`. */
static void join_back(const struct flow *flow, struct matrix sum, const float *gate,
                      struct layer_norm norm)
{
    const struct wan *wan = flow->wan;
    flow->ops->layer_norm_backward(flow->device, used(flow, sum), gate, norm,
                                   used(flow, wan->normed), used(flow, wan->d_sum),
                                   gate ? used(flow, wan->d_branch) : nothing);
}

static void norm_input(const struct flow *flow, const struct wan_layer *layer)
{
    flow->ops->layer_norm_forward(flow->device, used(flow, layer->input), nothing, NULL,
                                  modulated_norm(flow, layer, SELF_PART), nothing,
                                  used(flow, flow->wan->normed));
}

/* In these four, the first matrix tells the number of rows. */
static void project_outer(const struct flow *flow, int linear, struct matrix x, struct matrix y)
{
    flow->ops->linear_forward(flow->device, flow->wan->outer[linear]->loaded, x, NULL, nothing,
                              first_rows(y, x.rows));
}

static void project(const struct flow *flow, const struct wan_layer *layer, int linear,
                    struct matrix x, struct matrix y)
{
    flow->ops->linear_forward(flow->device, layer->linears[linear]->loaded, x, flow->row_keys,
                              first_rows(layer->low[linear], x.rows), first_rows(y, x.rows));
}

static void project_back(const struct flow *flow, const struct wan_layer *layer, int linear,
                         struct matrix dy, struct matrix dx)
{
    if (dx.data || layer->low[linear].data)
        flow->ops->linear_backward(flow->device, layer->linears[linear]->loaded, dy, flow->row_keys,
                                   first_rows(layer->low[linear], dy.rows),
                                   first_rows(dx, dy.rows));
}

static void project_back_a(const struct flow *flow, const struct wan_layer *layer, int linear,
                           struct matrix x)
{
    if (layer->low[linear].data)
        flow->ops->linear_backward_a(flow->device, layer->linears[linear]->loaded, x,
                                     flow->row_keys, first_rows(layer->low[linear], x.rows));
}

static struct segments segment(const struct flow *flow, size_t which)
{
    return (struct segments){1, flow->starts[which][1], flow->wan->starts + 2 * which,
                             flow->starts[which]};
}

/* The normed queries are the first band of `qk`. */
static struct attention attention_of(const struct flow *flow, struct segments keys, struct matrix k,
                                     struct matrix v, struct wan_attended attended)
{
    const struct wan_config *config = &flow->wan->config;
    return (struct attention){.heads = config->heads,
                              .kv_heads = config->heads,
                              .head_size = config->head_size,
                              .queries = segment(flow, 0),
                              .keys = keys,
                              .q = band(flow, used(flow, flow->wan->qk), 0),
                              .k = k,
                              .v = v,
                              .out = used(flow, attended.out),
                              .statistics = attended.statistics};
}

/* Norms and turns the queries and keys. */
static struct attention prepare_self(const struct flow *flow, const struct wan_layer *layer)
{
    struct matrix qkv = used(flow, layer->kept.qkv), qk = used(flow, flow->wan->qk);
    for (int at = 0; at < 2; at++)
        flow->ops->qk_norm_forward(flow->device, band(flow, qkv, at),
                                   qk_norm_of(flow, layer, WAN_Q_NORM + at), band(flow, qk, at));
    return attention_of(flow, segment(flow, 0), band(flow, qk, 1), band(flow, qkv, 2), layer->self);
}

static void prepare_cross_queries(const struct flow *flow, const struct wan_layer *layer)
{
    flow->ops->qk_norm_forward(flow->device, used(flow, layer->kept.query),
                               qk_norm_of(flow, layer, WAN_QUERY_NORM),
                               band(flow, used(flow, flow->wan->qk), 0));
}

/* Norms one context's keys. */
static struct attention prepare_cross(const struct flow *flow, const struct wan_layer *layer,
                                      int context)
{
    struct matrix kv = used_by(flow, context, layer->kept.kv[context]);
    struct matrix keys = used_by(flow, context, flow->wan->keys);
    flow->ops->qk_norm_forward(flow->device, band(flow, kv, 0),
                               qk_norm_of(flow, layer, WAN_KEY_NORM + context), keys);
    return attention_of(flow, segment(flow, 1 + context), keys, band(flow, kv, 1),
                        layer->kept.cross[context]);
}

/* Each context has a softmax of its own, and their results add up. May use `normed`. */
static struct matrix cross_result(const struct flow *flow, const struct wan_layer *layer)
{
    struct matrix of_text = used(flow, layer->kept.cross[WAN_TEXT].out);
    if (wan_contexts(flow->wan) == 1)
        return of_text;
    struct matrix sum = used(flow, flow->wan->normed);
    flow->ops->add(flow->device, of_text, used(flow, layer->kept.cross[WAN_IMAGE].out), sum);
    return sum;
}

static void cross_forward(const struct flow *flow, const struct wan_layer *layer)
{
    const struct wan *wan = flow->wan;
    project(flow, layer, WAN_QUERY, used(flow, wan->normed), layer->kept.query);
    prepare_cross_queries(flow, layer);
    for (int context = 0; context < wan_contexts(wan); context++) {
        project(flow, layer, WAN_KV + context, used_by(flow, context, wan->contexts[context]),
                layer->kept.kv[context]);
        struct attention attention = prepare_cross(flow, layer, context);
        flow->ops->attention_forward(flow->device, &attention);
    }
    project(flow, layer, WAN_CROSS_OUT, cross_result(flow, layer), wan->branch);
}

/* From the layer's normed input to all that it keeps. */
static void fill_kept(const struct flow *flow, const struct wan_layer *layer, bool attend)
{
    const struct wan *wan = flow->wan;
    const struct wan_kept *kept = &layer->kept;
    project(flow, layer, WAN_QKV, used(flow, wan->normed), kept->qkv);
    if (attend) {
        struct attention attention = prepare_self(flow, layer);
        flow->ops->attention_forward(flow->device, &attention);
    }
    project(flow, layer, WAN_OUT, used(flow, layer->self.out), wan->branch);
    join(flow, layer->input, modulation(flow, layer, SELF_PART, WAN_GATE), cross_norm(flow, layer),
         kept->after_self);
    cross_forward(flow, layer);
    join(flow, kept->after_self, NULL, modulated_norm(flow, layer, FFN_PART), kept->after_cross);
    project(flow, layer, WAN_UP, used(flow, wan->normed), kept->up);
}

static int forward(const struct flow *flow, struct error *error)
{
    const struct wan *wan = flow->wan;
    const struct wan_layer *layer = wan->layers, *end = layer + wan->config.layers;
    project_outer(flow, WAN_PATCHES, used(flow, wan->input.patches), layer->input);
    norm_input(flow, layer);
    for (; layer < end; layer++) {
        if (*wan->stop)
            return error_set(error, "stopped");
        fill_kept(flow, layer, true);
        flow->ops->activate(flow->device, ACTIVATION_GELU_TANH, used(flow, layer->kept.up),
                            used(flow, wan->activated));
        project(flow, layer, WAN_DOWN, used(flow, wan->activated), wan->branch);
        join(flow, layer->kept.after_cross, modulation(flow, layer, FFN_PART, WAN_GATE),
             modulated_norm(flow, layer + 1, SELF_PART),
             layer + 1 == end ? wan->last : layer[1].input);
    }
    project_outer(flow, WAN_HEAD, used(flow, wan->normed), wan->predicted);
    return 0;
}

static void ffn_backward(const struct flow *flow, const struct wan_layer *layer)
{
    const struct wan *wan = flow->wan;
    struct matrix up = used(flow, layer->kept.up), activated = used(flow, wan->activated);
    project_back(flow, layer, WAN_DOWN, used(flow, wan->d_branch), activated);
    flow->ops->gelu_backward(flow->device, up, activated);
    project_back_a(flow, layer, WAN_DOWN, activated);
    project_back(flow, layer, WAN_UP, up, wan->normed);
    join_back(flow, layer->kept.after_cross, NULL, modulated_norm(flow, layer, FFN_PART));
    project_back_a(flow, layer, WAN_UP, used(flow, wan->normed));
}

/* From the gradient of the attention's result, in `branch`. */
static void context_backward(const struct flow *flow, const struct wan_layer *layer, int context,
                             struct matrix dq)
{
    const struct wan *wan = flow->wan;
    struct matrix d_kv = used_by(flow, context, wan->d_kv);
    struct attention attention = prepare_cross(flow, layer, context);
    flow->ops->attention_backward(flow->device, &attention, used(flow, wan->branch), dq,
                                  band(flow, d_kv, 0), band(flow, d_kv, 1));
    flow->ops->qk_norm_backward(
        flow->device, band(flow, used_by(flow, context, layer->kept.kv[context]), 0),
        qk_norm_of(flow, layer, WAN_KEY_NORM + context), band(flow, d_kv, 0));
    project_back(flow, layer, WAN_KV + context, d_kv, nothing);
    project_back_a(flow, layer, WAN_KV + context, used_by(flow, context, wan->contexts[context]));
}

static void cross_backward(const struct flow *flow, const struct wan_layer *layer)
{
    const struct wan *wan = flow->wan;
    struct matrix slopes = used(flow, wan->d_qkv), dq = band(flow, slopes, WAN_TEXT);
    project_back(flow, layer, WAN_CROSS_OUT, used(flow, wan->d_sum), wan->branch);
    project_back_a(flow, layer, WAN_CROSS_OUT, cross_result(flow, layer));
    prepare_cross_queries(flow, layer);
    for (int context = 0; context < wan_contexts(wan); context++)
        context_backward(flow, layer, context, band(flow, slopes, context));
    if (wan_contexts(wan) > 1)
        flow->ops->add(flow->device, dq, band(flow, slopes, WAN_IMAGE), dq);
    flow->ops->qk_norm_backward(flow->device, used(flow, layer->kept.query),
                                qk_norm_of(flow, layer, WAN_QUERY_NORM), dq);
    project_back(flow, layer, WAN_QUERY, dq, wan->normed);
    join_back(flow, layer->kept.after_self, modulation(flow, layer, SELF_PART, WAN_GATE),
              cross_norm(flow, layer));
    project_back_a(flow, layer, WAN_QUERY, used(flow, wan->normed));
}

/* Through the norm at the start of a layer or of the head, and the gate before it. */
static void input_backward(const struct flow *flow, const struct wan_layer *layer,
                           struct matrix input)
{
    join_back(flow, input, modulation(flow, layer - 1, FFN_PART, WAN_GATE),
              modulated_norm(flow, layer, SELF_PART));
}

static void self_backward(const struct flow *flow, const struct wan_layer *layer)
{
    const struct wan *wan = flow->wan;
    struct matrix d_qkv = used(flow, wan->d_qkv);
    project_back(flow, layer, WAN_OUT, used(flow, wan->d_branch), wan->branch);
    project_back_a(flow, layer, WAN_OUT, used(flow, layer->self.out));
    struct attention attention = prepare_self(flow, layer);
    flow->ops->attention_backward(flow->device, &attention, used(flow, wan->branch),
                                  band(flow, d_qkv, 0), band(flow, d_qkv, 1), band(flow, d_qkv, 2));
    for (int at = 0; at < 2; at++)
        flow->ops->qk_norm_backward(flow->device, band(flow, used(flow, layer->kept.qkv), at),
                                    qk_norm_of(flow, layer, WAN_Q_NORM + at),
                                    band(flow, d_qkv, at));
    if (layer == wan->layers) { /* nothing below it learns */
        project_back(flow, layer, WAN_QKV, d_qkv, nothing);
        norm_input(flow, layer);
    } else {
        project_back(flow, layer, WAN_QKV, d_qkv, wan->normed);
        input_backward(flow, layer, layer->input);
    }
    project_back_a(flow, layer, WAN_QKV, used(flow, wan->normed));
}

static size_t bytes_of(const struct flow *flow, struct matrix matrix)
{
    return (size_t)matrix.rows * matrix.stride * element_bytes(flow->device->type);
}

/* Starts from the gradient in `predicted`. */
static int backward(const struct flow *flow, struct error *error)
{
    const struct wan *wan = flow->wan;
    flow->ops->linear_backward(flow->device, wan->outer[WAN_HEAD]->loaded,
                               used(flow, wan->predicted), NULL, nothing, used(flow, wan->normed));
    flow->ops->zero(flow->device, wan->d_sum.data, bytes_of(flow, used(flow, wan->d_sum)));
    input_backward(flow, wan->layers + wan->config.layers, wan->last);
    for (int number = wan->config.layers - 1; number >= 0; number--) {
        const struct wan_layer *layer = &wan->layers[number];
        if (*wan->stop)
            return error_set(error, "stopped");
        if (number < wan->plan.recomputed) {
            norm_input(flow, layer);
            fill_kept(flow, layer, number < wan->plan.reattended);
        }
        ffn_backward(flow, layer);
        cross_backward(flow, layer);
        self_backward(flow, layer);
    }
    return 0;
}

/* The layers' tables get the time's spread embedding, and the head's gets the embedding itself. */
static void add_time(const struct flow *flow, const float *spread, const float *embedding)
{
    const struct wan *wan = flow->wan;
    size_t dim = flow->dim, rows = wan_modulation_length(&wan->config) / dim;
    for (size_t row = 0; row < rows; row++) {
        const float *time =
            row < rows - WAN_HEAD_ROWS ? spread + row % WAN_LAYER_ROWS * dim : embedding;
        for (size_t i = 0; i < dim; i++)
            wan->staged_modulation[row * dim + i] = wan->tables[row * dim + i] + time[i];
    }
    flow->ops->upload(flow->device, wan->modulation, wan->staged_modulation,
                      rows * dim * sizeof(float));
}

static int embed_time(const struct flow *flow, struct error *error)
{
    const struct wan *wan = flow->wan;
    int spread = WAN_LAYER_ROWS * flow->dim, length = wan->time.columns;
    struct matrix hidden = wan->time_hidden, embedding = band(flow, wan->time, WAN_LAYER_ROWS);
    project_outer(flow, WAN_TIME_UP, wan->input.time, hidden);
    flow->ops->activate(flow->device, ACTIVATION_SILU, hidden, hidden);
    project_outer(flow, WAN_TIME_DOWN, hidden, embedding);
    flow->ops->activate(flow->device, ACTIVATION_SILU, embedding, hidden);
    project_outer(flow, WAN_TIME_SPREAD, hidden,
                  matrix_columns(flow->device, wan->time, 0, spread));
    float *time = xcalloc(2 * (size_t)length, sizeof *time), *fetched = time + length;
    int result = flow->ops->download(flow->device, fetched, wan->time.data,
                                     length * element_bytes(flow->device->type), error);
    weights_widen((struct host_array){fetched, flow->device->type}, length, time);
    add_time(flow, time, time + spread);
    free(time);
    return result;
}

static void embed_text(const struct flow *flow)
{
    const struct wan *wan = flow->wan;
    struct matrix hidden = used_by(flow, WAN_TEXT, wan->keys);
    project_outer(flow, WAN_TEXT_UP, wan->input.text, hidden);
    flow->ops->activate(flow->device, ACTIVATION_GELU_TANH, hidden, hidden);
    project_outer(flow, WAN_TEXT_DOWN, hidden, wan->contexts[WAN_TEXT]);
}

static void norm_image(const struct flow *flow, int scale, struct matrix x, struct matrix y)
{
    const struct wan_vector *vectors = flow->wan->image_vectors + scale;
    struct layer_norm norm = {vectors[0].values, vectors[1].values, image_epsilon};
    flow->ops->layer_norm_forward(flow->device, x, nothing, NULL, norm, nothing, y);
}

static void embed_image(const struct flow *flow)
{
    const struct wan *wan = flow->wan;
    struct matrix image = used_by(flow, WAN_IMAGE, wan->input.image);
    struct matrix hidden = used_by(flow, WAN_IMAGE, wan->image_hidden);
    struct matrix wide = used_by(flow, WAN_IMAGE, wan->keys);
    norm_image(flow, WAN_IN_SCALE, image, hidden);
    project_outer(flow, WAN_IMAGE_UP, hidden, image);
    flow->ops->activate(flow->device, ACTIVATION_GELU_ERF, image, image);
    project_outer(flow, WAN_IMAGE_DOWN, image, wide);
    norm_image(flow, WAN_OUT_SCALE, wide, used_by(flow, WAN_IMAGE, wan->contexts[WAN_IMAGE]));
}

static void send(const struct flow *flow, struct matrix to, struct matrix staged)
{
    if (to.data)
        flow->ops->upload(flow->device, to.data, staged.data, bytes_of(flow, to));
}

static void send_floats(const struct flow *flow, float *to, const float *staged, int columns)
{
    flow->ops->upload(flow->device, to, staged, (size_t)flow->tokens * columns * sizeof *to);
}

/* All is made before anything is sent, since sending may wait for the clip before. */
static void send_clip(struct flow *flow, const struct clip *clip, struct pass pass)
{
    struct wan *wan = flow->wan;
    const struct wan_input *staged = &wan->staged, *input = &wan->input;
    struct clip_size size = {clip->size.frames, clip->size.height, clip->size.width, 0, 0};
    wan_input_fill(staged, flow->device, &wan->config, wan->objective, clip, pass.key);
    if (memcmp(&size, &wan->turned, sizeof size) != 0) {
        wan->turned = size;
        wan_fill_turns(&wan->config, size, staged->turns);
        send_floats(flow, input->turns, staged->turns, wan->config.head_size);
    }
    if (pass.backward && wan->adapter.lora.dropout > 0) {
        int rows = larger(flow->tokens, wan->keys.rows);
        wan_input_fill_row_keys(staged, rows, pass.key);
        flow->ops->upload(flow->device, input->row_keys, staged->row_keys, rows * sizeof(uint64_t));
        flow->row_keys = input->row_keys;
    }
    send(flow, used(flow, input->patches), staged->patches);
    send(flow, input->time, staged->time);
    send(flow, input->text, staged->text);
    send(flow, input->image, staged->image);
    send_floats(flow, input->targets, staged->targets, wan->predicted.columns);
    flow->ops->upload(flow->device, wan->starts, flow->starts, sizeof flow->starts);
}

int wan_run(struct wan *wan, const struct clip *clip, struct pass pass, struct error *error)
{
    int tokens = wan_tokens(clip->size);
    struct flow flow = {
        .wan = wan,
        .device = wan->device,
        .ops = wan->device->ops,
        .dim = wan->config.dim,
        .tokens = tokens,
        .starts = {{0, tokens}, {0, wan->config.text_rows}, {0, clip->size.image_rows}}};
    send_clip(&flow, clip, pass);
    if (embed_time(&flow, error) < 0)
        return -1;
    embed_text(&flow);
    if (wan->config.image_dim)
        embed_image(&flow);
    if (forward(&flow, error) < 0)
        return -1;
    flow.ops->squared_error(wan->device, used(&flow, wan->predicted), wan->input.targets,
                            pass.backward, wan->loss);
    return pass.backward ? backward(&flow, error) : 0;
}
