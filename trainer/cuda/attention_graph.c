#include "trainer/cuda/attention_graph.h"

#define F32 CUDNN_DATA_FLOAT
#define BF16 CUDNN_DATA_BFLOAT16
#define INT32 CUDNN_DATA_INT32
#define BOOLEAN CUDNN_DATA_BOOLEAN

static const struct tensor none;

struct builder {
    struct graph *graph;
    const struct attention_shape *shape;
    /* Each is left out where the shape does not call for it. */
    struct tensor query_lengths, key_lengths;
    struct tensor q_offsets, k_offsets, v_offsets, out_offsets, statistics_offsets;
    struct tensor q, k_transposed, statistics, scale;
};

static struct extent dense(const struct builder *self, int64_t rows, int64_t columns)
{
    int64_t heads = self->shape->heads;
    return (struct extent){{self->shape->batch, heads, rows, columns},
                           {heads * rows * columns, rows * columns, columns, 1}};
}

/* The heads of a row lie side by side. */
static struct extent interleaved(const struct builder *self, int64_t heads, int64_t rows,
                                 int64_t columns, int64_t stride)
{
    return (struct extent){{self->shape->batch, heads, rows, columns},
                           {rows * stride, columns, stride, 1}};
}

static struct extent transposed(struct extent of)
{
    return (struct extent){{of.sizes[0], of.sizes[1], of.sizes[3], of.sizes[2]},
                           {of.strides[0], of.strides[1], of.strides[3], of.strides[2]}};
}

static struct extent like_queries(const struct builder *self, int argument)
{
    const struct attention_shape *shape = self->shape;
    return interleaved(self, shape->heads, shape->queries, shape->head_size,
                       shape->strides[argument]);
}

static struct extent like_keys(const struct builder *self, int argument)
{
    const struct attention_shape *shape = self->shape;
    return interleaved(self, shape->kv_heads, shape->keys, shape->head_size,
                       shape->strides[argument]);
}

static struct tensor stored(struct builder *self, int argument, cudnnDataType_t type,
                            struct extent extent, struct tensor offsets)
{
    return graph_tensor(self->graph, (struct tensor_spec){argument, type, extent, offsets, false});
}

static struct tensor passing(struct builder *self, cudnnDataType_t type, struct extent extent)
{
    return stored(self, 0, type, extent, none);
}

static struct tensor list(struct builder *self, int argument, cudnnDataType_t type, int count)
{
    return stored(self, argument, type, (struct extent){{count, 1, 1, 1}, {1, 1, 1, 1}}, none);
}

static struct tensor constant(struct builder *self, int argument)
{
    struct extent one = {{1, 1, 1, 1}, {1, 1, 1, 1}};
    return graph_tensor(self->graph, (struct tensor_spec){argument, F32, one, none, true});
}

static struct tensor into(struct builder *self, cudnnPointwiseMode_t mode, struct tensor x,
                          struct tensor b, struct tensor out)
{
    return graph_pointwise(self->graph, (struct pointwise){mode, F32, x, b, none, 0}, out);
}

static struct tensor apply(struct builder *self, cudnnPointwiseMode_t mode, struct tensor x,
                           struct tensor b)
{
    return into(self, mode, x, b, passing(self, F32, x.extent));
}

static struct tensor compare(struct builder *self, cudnnPointwiseMode_t mode, struct tensor x,
                             struct tensor b)
{
    return graph_pointwise(self->graph, (struct pointwise){mode, BOOLEAN, x, b, none, 0},
                           passing(self, BOOLEAN, x.extent));
}

static struct tensor index_along(struct builder *self, struct tensor x, int axis,
                                 cudnnDataType_t math)
{
    struct pointwise index = {CUDNN_POINTWISE_GEN_INDEX, math, x, none, none, axis};
    return graph_pointwise(self->graph, index, passing(self, INT32, x.extent));
}

static struct tensor keep_where(struct builder *self, struct tensor scores, struct tensor kept,
                                int fill)
{
    struct pointwise choice = {CUDNN_POINTWISE_BINARY_SELECT, F32,  scores,
                               constant(self, fill),          kept, 0};
    return graph_pointwise(self->graph, choice, passing(self, F32, scores.extent));
}

static struct tensor mask_padding(struct builder *self, struct tensor scores)
{
    if (!self->shape->masked)
        return scores;
    struct tensor row = index_along(self, scores, 2, INT32);
    struct tensor column = index_along(self, scores, 3, INT32);
    struct tensor is_query = compare(self, CUDNN_POINTWISE_CMP_LT, row, self->query_lengths);
    struct tensor is_key = compare(self, CUDNN_POINTWISE_CMP_LT, column, self->key_lengths);
    return keep_where(self, scores, compare(self, CUDNN_POINTWISE_LOGICAL_AND, is_query, is_key),
                      ARGUMENT_PADDING_FILL);
}

static struct tensor mask_future(struct builder *self, struct tensor scores)
{
    if (!self->shape->causal)
        return scores;
    struct tensor row = index_along(self, scores, 2, F32);
    struct tensor column = index_along(self, scores, 3, F32);
    return keep_where(self, scores, compare(self, CUDNN_POINTWISE_CMP_GE, row, column),
                      ARGUMENT_CAUSAL_FILL);
}

static struct tensor along_rows(struct builder *self, cudnnReduceTensorOp_t mode, struct tensor x)
{
    return graph_reduce(self->graph, mode, x,
                        passing(self, F32, dense(self, self->shape->queries, 1)));
}

/* [queries, head_size] times [head_size, keys] */
static struct tensor pairs(struct builder *self, struct tensor a, struct tensor b)
{
    struct product_sizes sizes = {.m = self->query_lengths, .n = self->key_lengths};
    return graph_product(self->graph, a, b, sizes,
                         passing(self, F32, dense(self, self->shape->queries, self->shape->keys)));
}

/* [queries, keys] times [keys, head_size] */
static struct tensor over_keys(struct builder *self, struct tensor a, struct tensor b,
                               struct tensor out)
{
    struct product_sizes sizes = {.m = self->query_lengths, .k = self->key_lengths};
    return graph_product(self->graph, a, b, sizes, out);
}

static struct tensor padded_scores(struct builder *self)
{
    struct tensor products = pairs(self, self->q, self->k_transposed);
    return mask_padding(self, apply(self, CUDNN_POINTWISE_MUL, products, self->scale));
}

static struct tensor stored_out(struct builder *self, int argument)
{
    return stored(self, argument, BF16, like_queries(self, argument), self->out_offsets);
}

static void declare_inputs(struct builder *self)
{
    const struct attention_shape *shape = self->shape;
    if (shape->masked) {
        self->query_lengths = list(self, ARGUMENT_QUERY_LENGTHS, INT32, shape->batch);
        self->key_lengths = list(self, ARGUMENT_KEY_LENGTHS, INT32, shape->batch);
    }
    struct tensor *offsets[] = {&self->q_offsets, &self->k_offsets, &self->v_offsets,
                                &self->out_offsets, &self->statistics_offsets};
    for (int i = 0; shape->ragged && i < (int)COUNT_OF(offsets); i++)
        *offsets[i] = list(self, ARGUMENT_Q_OFFSETS + i, CUDNN_DATA_INT64, shape->batch + 1);
    self->q = stored(self, ARGUMENT_Q, BF16, like_queries(self, ARGUMENT_Q), self->q_offsets);
    self->k_transposed =
        stored(self, ARGUMENT_K, BF16, transposed(like_keys(self, ARGUMENT_K)), self->k_offsets);
    struct extent statistics =
        shape->ragged ? interleaved(self, shape->heads, shape->queries, 1, shape->heads)
                      : dense(self, shape->queries, 1);
    self->statistics = stored(self, ARGUMENT_STATISTICS, F32, statistics, self->statistics_offsets);
    self->scale = constant(self, ARGUMENT_SCALE);
}

static void forward(struct builder *self)
{
    struct tensor scores = mask_future(self, padded_scores(self));
    struct tensor top = along_rows(self, CUDNN_REDUCE_TENSOR_MAX, scores);
    struct tensor lowered = apply(self, CUDNN_POINTWISE_SUB, scores, top);
    struct tensor weights = apply(self, CUDNN_POINTWISE_EXP, lowered, none);
    struct tensor sum = along_rows(self, CUDNN_REDUCE_TENSOR_ADD, weights);
    into(self, CUDNN_POINTWISE_ADD, top, apply(self, CUDNN_POINTWISE_LOG, sum, none),
         self->statistics);
    struct tensor shares =
        into(self, CUDNN_POINTWISE_DIV, weights, sum, passing(self, BF16, weights.extent));
    struct tensor v = stored(self, ARGUMENT_V, BF16, like_keys(self, ARGUMENT_V), self->v_offsets);
    over_keys(self, shares, v, stored_out(self, ARGUMENT_OUT));
}

/* Of d_out * out. The factor of one is where dropout's would be. */
static struct tensor row_sums(struct builder *self, struct tensor d_out)
{
    struct tensor terms =
        into(self, CUDNN_POINTWISE_MUL, d_out, stored_out(self, ARGUMENT_OUT),
             passing(self, F32, dense(self, self->shape->queries, self->shape->head_size)));
    struct tensor sums = along_rows(self, CUDNN_REDUCE_TENSOR_ADD, terms);
    struct tensor one = constant(self, ARGUMENT_ONE);
    return into(
        self, CUDNN_POINTWISE_MUL, sums, one,
        stored(self, ARGUMENT_ROW_SUMS, F32, self->statistics.extent, self->statistics_offsets));
}

/* A gradient for each query head. cuDNN scales a ragged one's offsets by heads / kv_heads. */
static struct tensor for_each_head(struct builder *self, int argument, struct tensor offsets)
{
    const struct attention_shape *shape = self->shape;
    if (!shape->ragged)
        return passing(self, BF16, dense(self, shape->keys, shape->head_size));
    return stored(self, argument, BF16,
                  interleaved(self, shape->heads, shape->keys, shape->head_size,
                              (int64_t)shape->heads * shape->head_size),
                  offsets);
}

/* dk or dv: the transpose of [queries, keys], times [queries, head_size] */
static void over_queries(struct builder *self, struct tensor a, struct tensor b, int argument)
{
    bool is_dk = argument == ARGUMENT_DK, grouped = self->shape->heads != self->shape->kv_heads;
    struct tensor offsets = is_dk ? self->k_offsets : self->v_offsets;
    struct tensor out = stored(self, argument, BF16, like_keys(self, argument), offsets);
    struct tensor each =
        grouped ? for_each_head(self, is_dk ? ARGUMENT_EACH_DK : ARGUMENT_EACH_DV, offsets) : out;
    struct tensor turned = graph_reshape(self->graph, a, passing(self, BF16, transposed(a.extent)));
    struct product_sizes sizes = {.m = self->key_lengths, .k = self->query_lengths};
    graph_product(self->graph, turned, b, sizes, each);
    if (grouped)
        graph_reduce(self->graph, CUDNN_REDUCE_TENSOR_ADD, each, out);
}

static void query_gradient(struct builder *self, struct tensor d_scores)
{
    const struct attention_shape *shape = self->shape;
    struct tensor k =
        graph_reshape(self->graph, self->k_transposed,
                      stored(self, 0, F32, like_keys(self, ARGUMENT_K), self->k_offsets));
    struct extent extent = like_queries(self, ARGUMENT_DQ);
    struct tensor sums = stored(
        self, ARGUMENT_DQ_SUMS, F32,
        shape->ragged ? extent : dense(self, shape->queries, shape->head_size), self->q_offsets);
    over_keys(self, d_scores, k, sums);
    into(self, CUDNN_POINTWISE_IDENTITY, sums, none,
         stored(self, ARGUMENT_DQ, BF16, extent, self->q_offsets));
}

static void backward(struct builder *self)
{
    struct tensor d_out = stored_out(self, ARGUMENT_D_OUT);
    struct tensor sums = row_sums(self, d_out);
    struct tensor lowered = apply(self, CUDNN_POINTWISE_SUB, padded_scores(self), self->statistics);
    struct tensor shares = apply(self, CUDNN_POINTWISE_EXP, mask_future(self, lowered), none);
    over_queries(self, shares, d_out, ARGUMENT_DV);

    struct tensor v_transposed =
        stored(self, ARGUMENT_V, BF16, transposed(like_keys(self, ARGUMENT_V)), self->v_offsets);
    struct tensor slopes = apply(self, CUDNN_POINTWISE_SUB, pairs(self, d_out, v_transposed), sums);
    struct tensor unscaled = apply(self, CUDNN_POINTWISE_MUL, slopes, shares);
    struct tensor d_scores = apply(self, CUDNN_POINTWISE_MUL, unscaled, self->scale);
    over_queries(self, d_scores, self->q, ARGUMENT_DK);
    query_gradient(self, d_scores);
}

size_t attention_graph_workspace_bytes(const struct attention_shape *shape)
{
    /* Ampere's engine keeps its own f32 dq, and all keep dk and dv for each query head. */
    size_t rows = shape->queries + (shape->heads == shape->kv_heads ? 0 : shape->keys) + 256;
    size_t sums = rows * shape->heads * shape->head_size * sizeof(float);
    return (1 << 20) + shape->batch * (1024 + (shape->backward && !shape->ragged ? sums : 0));
}

struct graph *attention_graph(const struct attention_shape *shape, struct graph_target target,
                              struct error *error)
{
    struct builder builder = {.graph = graph_start(), .shape = shape};
    declare_inputs(&builder);
    if (shape->backward)
        backward(&builder);
    else
        forward(&builder);
    if (graph_finish(builder.graph, target, attention_graph_workspace_bytes(shape), error) == 0)
        return builder.graph;
    graph_destroy(builder.graph);
    error_write_prefix(
        error,
        "cuDNN cannot make %s attention of %d x %d queries and %d keys, with %d and %d "
        "heads of size %d",
        shape->backward ? "backward" : "forward", shape->batch, shape->queries, shape->keys,
        shape->heads, shape->kv_heads, shape->head_size);
    return NULL;
}
