/* Each op alone, but for the linears. Row counts, ranks and vocabularies are odd; widths are
 * multiples of 16, as in every real model, but seldom powers of two. */
#include "trainer/check/checks.h"

static const struct matrix nothing;

struct size {
    int rows, columns;
};

static void check_gather(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    struct matrix from = rig_matrix(rig, size->rows, size->columns, 0, 1);
    struct matrix picked = rig_matrix(rig, size->rows + 6, size->columns, 24, 1);
    struct matrix copy = rig_matrix(rig, size->rows - 2, size->columns, 8, 1);
    const int32_t *picks = rig_indices(rig, picked.rows, -1, from.rows);
    if (rig->failed)
        return;
    rig->ops->gather(rig->device, from, picks, picked);
    rig->ops->gather(rig->device, from, NULL, copy);
    rig_keep_matrix(rig, "picked rows", picked);
    rig_keep_matrix(rig, "copy", copy);
}

static void check_norm(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    enum { X, BRANCH, SUM, Y, PLAIN_Y, DY, D_SUM, MATRICES };
    static const char *const names[MATRICES] = {"x",       "branch", "sum",  "y",
                                                "plain y", "dy",     "d_sum"};
    struct matrix of[MATRICES];
    for (int i = 0; i < MATRICES; i++)
        of[i] = rig_matrix(rig, size->rows, size->columns, 8 * i, i == D_SUM ? 0.125f : 2);
    const float *weight = rig_floats(rig, size->columns, 2), epsilon = 0.25f;
    if (rig->failed)
        return;
    rig->ops->norm_forward(rig->device, of[X], nothing, weight, epsilon, nothing, of[PLAIN_Y]);
    rig->ops->norm_forward(rig->device, of[X], of[BRANCH], weight, epsilon, of[SUM], of[Y]);
    rig->ops->norm_forward(rig->device, of[X], of[BRANCH], weight, epsilon, of[X], of[BRANCH]);
    rig->ops->norm_backward(rig->device, of[SUM], weight, epsilon, of[DY], of[D_SUM]);
    for (int i = 0; i < MATRICES; i++)
        rig_keep_matrix(rig, names[i], of[i]);
}

static void check_rope(struct rig *rig, const void *argument)
{
    const struct size *head = argument;
    enum { HEADS = 5, POSITIONS = 19 };
    struct matrix forth = rig_matrix(rig, head->rows, HEADS * head->columns, 0, 1);
    struct matrix back = rig_matrix(rig, head->rows, HEADS * head->columns, 16, 1);
    const int32_t *positions = rig_indices(rig, head->rows, 0, POSITIONS);
    const float *table = rig_floats(rig, (size_t)POSITIONS * head->columns, 1);
    if (rig->failed)
        return;
    rig->ops->rope(rig->device, forth, head->columns, positions, table, false);
    rig->ops->rope(rig->device, back, head->columns, positions, table, true);
    rig_keep_matrix(rig, "turned", forth);
    rig_keep_matrix(rig, "turned back", back);
}

enum { MAX_SEGMENTS = 4 };

struct attention_shape {
    int heads, kv_heads, head_size;
    bool causal;
    int queries[MAX_SEGMENTS], keys[MAX_SEGMENTS]; /* no keys: the same as the queries */
};

static struct segments segments_of(struct rig *rig, const int *lengths)
{
    int32_t *starts = arena_array(&rig->arena, MAX_SEGMENTS + 1, sizeof *starts);
    struct segments segments = {.host_starts = starts};
    for (int i = 0; i < MAX_SEGMENTS && lengths[i]; i++, segments.count++) {
        starts[i + 1] = starts[i] + lengths[i];
        segments.longest = lengths[i] > segments.longest ? lengths[i] : segments.longest;
    }
    segments.starts = rig_upload(rig, starts, (segments.count + 1) * sizeof *starts);
    return segments;
}

static void check_attention_backward(struct rig *rig, const struct attention *at)
{
    struct matrix d_out = rig_matrix(rig, at->q.rows, at->q.columns, 0, 1);
    struct matrix dq = rig_matrix(rig, at->q.rows, at->q.columns, 8, 1);
    struct matrix dk = rig_matrix(rig, at->k.rows, at->k.columns, 16, 1);
    struct matrix dv = rig_matrix(rig, at->k.rows, at->k.columns, 16, 1);
    if (rig->failed)
        return;
    rig->ops->attention_backward(rig->device, at, d_out, dq, dk, dv);
    rig_keep_matrix(rig, "dq", dq);
    rig_keep_matrix(rig, "dk", dk);
    rig_keep_matrix(rig, "dv", dv);
}

static void check_attention(struct rig *rig, const void *argument)
{
    const struct attention_shape *shape = argument;
    struct attention at = {.heads = shape->heads,
                           .kv_heads = shape->kv_heads,
                           .head_size = shape->head_size,
                           .causal = shape->causal};
    at.queries = segments_of(rig, shape->queries);
    at.keys = shape->keys[0] ? segments_of(rig, shape->keys) : at.queries;
    int count = at.queries.count;
    int queries = at.queries.host_starts[count], keys = at.keys.host_starts[count];
    at.q = rig_matrix(rig, queries, at.heads * at.head_size, 8, 2);
    at.k = rig_matrix(rig, keys, at.kv_heads * at.head_size, 16, 2);
    at.v = rig_matrix(rig, keys, at.kv_heads * at.head_size, at.causal ? 16 : 32, 1);
    at.out = rig_matrix(rig, queries, at.q.columns, 24, 1);
    at.statistics = rig_floats(rig, (size_t)queries * at.heads, 1);
    int longest = at.queries.longest > at.keys.longest ? at.queries.longest : at.keys.longest;
    if (!rig_reserve(rig, (struct workload){.rows = queries > keys ? queries : keys,
                                            .segments = count,
                                            .longest = longest,
                                            .heads = at.heads,
                                            .kv_heads = at.kv_heads,
                                            .head_size = at.head_size,
                                            .causal = at.causal}))
        return;
    rig->ops->attention_forward(rig->device, &at);
    rig_keep_matrix(rig, "out", at.out);
    if (!at.causal || queries == keys)
        check_attention_backward(rig, &at);
}

static void check_swiglu(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    struct matrix gate_up = rig_matrix(rig, size->rows, 2 * size->columns, 8, 6);
    struct matrix y = rig_matrix(rig, size->rows, size->columns, 16, 1);
    struct matrix dy = rig_matrix(rig, size->rows, size->columns, 0, 1);
    if (rig->failed)
        return;
    rig->ops->swiglu_forward(rig->device, gate_up, y);
    rig->ops->swiglu_backward(rig->device, gate_up, dy);
    rig_keep_matrix(rig, "y", y);
    rig_keep_matrix(rig, "y again", dy);
    rig_keep_matrix(rig, "the gradient", gate_up);
}

static void check_cross_entropy(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    struct matrix scored = rig_matrix(rig, size->rows, size->columns, 0, 100);
    struct matrix learned = rig_matrix(rig, size->rows, size->columns, 0, 8);
    const int32_t *targets = rig_indices(rig, size->rows, 0, size->columns);
    double *losses = rig_upload(rig, (const double[]){100, 100}, 2 * sizeof(double));
    if (!rig_reserve(rig, (struct workload){.rows = size->rows,
                                            .logit_rows = size->rows,
                                            .vocabulary = size->columns}))
        return;
    rig->ops->cross_entropy(rig->device, scored, targets, false, &losses[0]);
    rig->ops->cross_entropy(rig->device, learned, targets, true, &losses[1]);
    rig_keep_double(rig, "the loss of large logits", &losses[0]);
    rig_keep_double(rig, "the loss", &losses[1]);
    rig_keep_matrix(rig, "the gradient", learned);
}

bool check_applies(const struct check *check, const struct device *device)
{
    return check->run != check_cross_entropy || device->ops->cross_entropy;
}

static void check_layer_norm(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    enum { X, BRANCH, SUM, Y, PLAIN_Y, DY, PLAIN_DY, D_SUM, D_BRANCH, MATRICES };
    static const char *const names[MATRICES] = {"x",  "branch",   "sum",   "y",       "plain y",
                                                "dy", "plain dy", "d_sum", "d_branch"};
    struct matrix of[MATRICES];
    for (int i = 0; i < MATRICES; i++)
        of[i] = rig_matrix(rig, size->rows, size->columns, 8 * i, i == D_SUM ? 0.125f : 2);
    const float *gate = rig_floats(rig, size->columns, 2);
    struct layer_norm norm = {.scale = rig_floats(rig, size->columns, 2), .epsilon = 0.25f};
    norm.shift = rig_floats(rig, size->columns, 1);
    if (rig->failed)
        return;
    /* These two have means well away from zero afterwards. */
    rig->ops->activate(rig->device, ACTIVATION_SILU, of[X], of[X]);
    rig->ops->activate(rig->device, ACTIVATION_SILU, of[DY], of[DY]);
    rig->ops->layer_norm_forward(rig->device, of[X], nothing, NULL, norm, nothing, of[PLAIN_Y]);
    rig->ops->layer_norm_forward(rig->device, of[X], of[BRANCH], gate, norm, of[SUM], of[Y]);
    rig->ops->layer_norm_forward(rig->device, of[X], of[BRANCH], NULL, norm, of[X], of[BRANCH]);
    rig->ops->layer_norm_backward(rig->device, of[X], NULL, norm, of[PLAIN_DY], of[D_SUM], nothing);
    rig->ops->layer_norm_backward(rig->device, of[SUM], gate, norm, of[DY], of[D_SUM],
                                  of[D_BRANCH]);
    for (int i = 0; i < MATRICES; i++)
        rig_keep_matrix(rig, names[i], of[i]);
}

struct heads_shape {
    int rows, heads, head_size;
    bool turned;
};

static void check_qk_norm(struct rig *rig, const void *argument)
{
    const struct heads_shape *shape = argument;
    int rows = shape->rows, columns = shape->heads * shape->head_size;
    struct matrix x = rig_matrix(rig, rows, columns, 16, 2),
                  y = rig_matrix(rig, rows, columns, 0, 1);
    struct matrix dy = rig_matrix(rig, rows, columns, 8, 1);
    struct qk_norm norm = {rig_floats(rig, columns, 2), 0.25f, shape->head_size, NULL};
    if (shape->turned)
        norm.turns = rig_floats(rig, (size_t)rows * shape->head_size, 1);
    if (rig->failed)
        return;
    rig->ops->qk_norm_forward(rig->device, x, norm, y);
    rig->ops->qk_norm_backward(rig->device, x, norm, dy);
    rig_keep_matrix(rig, "x", x);
    rig_keep_matrix(rig, "y", y);
    rig_keep_matrix(rig, "the gradient", dy);
}

static void check_activations(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    enum { X, TANH_Y, ERF_Y, SILU_Y, DY, MATRICES };
    static const char *const names[MATRICES] = {"the gradient", "tanh GELU", "erf GELU", "SiLU",
                                                "tanh GELU again"};
    struct matrix of[MATRICES];
    for (int i = 0; i < MATRICES; i++)
        of[i] = rig_matrix(rig, size->rows, size->columns, 8 * i, i == SILU_Y ? 100 : 4);
    if (rig->failed)
        return;
    rig->ops->activate(rig->device, ACTIVATION_GELU_TANH, of[X], of[TANH_Y]);
    rig->ops->activate(rig->device, ACTIVATION_GELU_ERF, of[X], of[ERF_Y]);
    rig->ops->activate(rig->device, ACTIVATION_SILU, of[SILU_Y], of[SILU_Y]);
    rig->ops->gelu_backward(rig->device, of[X], of[DY]);
    for (int i = 0; i < MATRICES; i++)
        rig_keep_matrix(rig, names[i], of[i]);
}

static void check_add(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    struct matrix a = rig_matrix(rig, size->rows, size->columns, 0, 1);
    struct matrix b = rig_matrix(rig, size->rows, size->columns, 8, 1);
    struct matrix sum = rig_matrix(rig, size->rows, size->columns, 16, 1);
    if (rig->failed)
        return;
    rig->ops->add(rig->device, a, b, sum);
    rig->ops->add(rig->device, a, sum, a);
    rig_keep_matrix(rig, "the sum", sum);
    rig_keep_matrix(rig, "the sum in place", a);
}

static void check_squared_error(struct rig *rig, const void *argument)
{
    const struct size *size = argument;
    struct matrix y = rig_matrix(rig, size->rows, size->columns, 8, 2);
    const float *targets = rig_floats(rig, (size_t)size->rows * size->columns, 3);
    double *loss = rig_upload(rig, &(double){1}, sizeof *loss);
    if (!rig_reserve(rig, (struct workload){.rows = size->rows}))
        return;
    rig->ops->squared_error(rig->device, y, targets, false, loss);
    rig->ops->squared_error(rig->device, y, targets, true, loss);
    rig_keep_double(rig, "the loss", loss);
    rig_keep_matrix(rig, "the gradient", y);
}

static void check_optimizer(struct rig *rig, const void *argument)
{
    size_t count = ((const struct size *)argument)->columns;
    const struct adamw_step step = {0.5f, 0.9f, 0.999f, 1e-3f, 0.95f, 0.25f, 3};
    float *gradients = rig_floats(rig, count, 1), *values = rig_floats(rig, count, 1);
    float *means = rig_floats(rig, count, 0.125f), *squares = rig_floats(rig, count, 0);
    double *sum = rig_upload(rig, &(double){100}, sizeof *sum);
    if (rig->failed)
        return;
    rig->ops->sum_squares(rig->device, gradients, count, sum);
    for (int repeat = 0; repeat < 2; repeat++)
        rig->ops->adamw(rig->device, step, count, gradients, values, means, squares);
    rig_keep_double(rig, "the sum of squares", sum);
    rig_keep_floats(rig, "values", values, count);
    rig_keep_floats(rig, "means", means, count);
    rig_keep_floats(rig, "squares", squares, count);
    rig->ops->zero(rig->device, gradients + 1, (count - 2) * sizeof *gradients);
    rig_keep_floats(rig, "zeroed gradients", gradients, count);
}

#define ATTENTION(...)                                                                             \
    check_attention, &(const struct attention_shape){__VA_ARGS__}, EXACT_AS_ACTIVATIONS
#define QK_NORM(...) check_qk_norm, &(const struct heads_shape){__VA_ARGS__}, EXACT_AS_ACTIVATIONS
#define SIZED(check, rows, columns) check, &(const struct size){rows, columns}, EXACT_AS_ACTIVATIONS

const struct check op_checks[] = {
    {"gather", check_gather, &(const struct size){33, 80}, EXACT_AS_F32, true},
    {"norm", SIZED(check_norm, 19, 176), true},
    {"norm, wide", SIZED(check_norm, 9, 5136), false},
    {"rope", SIZED(check_rope, 27, 64), true},
    {"rope, odd head", SIZED(check_rope, 171, 48), false},
    {"attention, packed", ATTENTION(4, 2, 64, true, .queries = {35, 1, 67, 2}), true},
    {"attention, whole tiles", ATTENTION(2, 1, 128, true, .queries = {128}), true},
    {"attention, long", ATTENTION(3, 1, 32, true, .queries = {531}), false},
    {"attention, head size 128", ATTENTION(2, 2, 128, true, .queries = {130, 33}), false},
    {"attention, cached keys", ATTENTION(4, 1, 64, true, {3}, {300}), false},
    {"attention, cross", ATTENTION(2, 2, 48, false, {150, 7}, {17, 270}), false},
    {"attention, full", ATTENTION(2, 2, 128, false, .queries = {301}), false},
    {"swiglu", SIZED(check_swiglu, 171, 208), true},
    {"cross entropy", SIZED(check_cross_entropy, 13, 5003), true},
    {"layer norm", SIZED(check_layer_norm, 19, 176), true},
    {"layer norm, wide", SIZED(check_layer_norm, 9, 5136), false},
    {"qk norm, turned", QK_NORM(27, 3, 48, true), true},
    {"qk norm, turned, wide", QK_NORM(9, 40, 128, true), false},
    {"qk norm", QK_NORM(171, 2, 128, false), false},
    {"activations", SIZED(check_activations, 171, 208), true},
    {"add", SIZED(check_add, 171, 208), true},
    {"squared error", SIZED(check_squared_error, 531, 64), true},
    {"optimizer", check_optimizer, &(const struct size){1, 10007}, EXACT_AS_F32, true},
    {0},
};
