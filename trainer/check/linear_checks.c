/* The ops that take a linear, with sizes as odd as those of op_checks.c. */
#include "trainer/check/checks.h"
#include "trainer/ops/block.h"
#include "trainer/ops/gated.h"
#include "trainer/ops/head.h"

static const struct matrix nothing;

struct linear_shape {
    int rows, inputs, outputs[LINEAR_MAX_PARTS];
    bool frozen[LINEAR_MAX_PARTS];
    int rank;
    float dropout;
    bool bias, exact, no_dx;
    enum element_type stored;
};

/* At an odd address, as a file may have it. F16 values are made from their bits. */
static struct host_array stored_weights(struct rig *rig, size_t count, enum element_type type)
{
    const float *values = rig_random(rig, count, 0.125f);
    char *bytes = (char *)arena_array(&rig->arena, count + 1, sizeof(float)) + 1;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = float_to_bits(values[i]);
        uint16_t half = (uint16_t)(bits >> 16);
        if (type == ELEMENT_F16)
            half = (half & 0x8000) | 0x2800 | (uint16_t)((half & 0xff) << 3);
        memcpy(bytes + i * element_bytes(type), type == ELEMENT_F32 ? (void *)&bits : (void *)&half,
               element_bytes(type));
    }
    return (struct host_array){bytes, type};
}

static struct linear_spec spec_of(struct rig *rig, const struct linear_shape *shape)
{
    struct linear_spec spec = {.inputs = shape->inputs,
                               .exact = shape->exact,
                               .rank = shape->rank,
                               .scale = 1.5f,
                               .dropout = shape->dropout};
    for (int p = 0; p < LINEAR_MAX_PARTS && shape->outputs[p]; p++) {
        struct linear_part *part = &spec.parts[spec.part_count++];
        *part = (struct linear_part){.outputs = shape->outputs[p],
                                     .adapted = shape->rank && !shape->frozen[p],
                                     .adapter_id = 7 + p};
        part->weight = stored_weights(rig, (size_t)part->outputs * spec.inputs, shape->stored);
        if (shape->bias)
            part->bias = stored_weights(rig, part->outputs, shape->stored);
    }
    size_t length = linear_place(&spec, spec.part_count).b;
    spec.values = rig_floats(rig, length + 1, 0.25f);
    spec.gradients = rig_floats(rig, length + 1, 1);
    return spec;
}

static void keep_gradients(struct rig *rig, const struct linear_spec *spec)
{
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p), next = linear_place(spec, p + 1);
        if (spec->parts[p].adapted) {
            rig_keep_floats(rig, "A's gradient", spec->gradients + at.a, next.a - at.a);
            rig_keep_floats(rig, "B's gradient", spec->gradients + at.b, next.b - at.b);
        }
    }
}

static struct linear *create(struct rig *rig, const struct linear_spec *spec, int rows)
{
    struct workload workload = {.rows = rows,
                                .dropout = spec->dropout > 0,
                                .logit_rows = spec->exact ? rows : 0,
                                .vocabulary = spec->exact ? linear_outputs(spec) : 0,
                                .logit_inputs = spec->inputs};
    workload_cover(&workload, spec);
    struct linear *linear =
        rig_reserve(rig, workload) ? rig->ops->linear_create(rig->device, spec, &rig->error) : NULL;
    rig_ok(rig, linear ? 0 : -1);
    return linear;
}

static void check_linear(struct rig *rig, const void *argument)
{
    const struct linear_shape *shape = argument;
    struct linear_spec spec = spec_of(rig, shape);
    int rows = shape->rows, outputs = linear_outputs(&spec), low_rank = linear_low_columns(&spec);
    int spare = rig->ops->linear_needs(rig->device, &spec).spare_columns;
    struct matrix x = rig_matrix(rig, rows, spec.inputs, spare, 1);
    struct matrix y = rig_matrix(rig, rows, outputs, 0, 1);
    struct matrix low = low_rank ? rig_matrix(rig, rows, low_rank, 0, 1) : nothing;
    struct matrix dy = rig_matrix(rig, rows, outputs, spare, 1);
    struct matrix dx = shape->no_dx ? nothing : rig_matrix(rig, rows, spec.inputs, 0, 1);
    const uint64_t *row_keys =
        shape->dropout > 0 ? (const uint64_t *)rig_floats(rig, 2 * (size_t)rows, 1) : NULL;
    struct linear *linear = create(rig, &spec, rows);
    if (!linear)
        return;
    if (low_rank)
        rig->ops->linear_refresh(rig->device, linear);
    rig->ops->linear_forward(rig->device, linear, x, row_keys, low, y);
    rig->ops->linear_backward(rig->device, linear, dy, row_keys, low, dx);
    if (low_rank)
        rig->ops->linear_backward_a(rig->device, linear, x, row_keys, low);
    rig_keep_matrix(rig, "x", x);
    rig_keep_matrix(rig, "y", y);
    rig_keep_matrix(rig, "dy", dy);
    if (dx.data)
        rig_keep_matrix(rig, "dx", dx);
    keep_gradients(rig, &spec);
    rig->ops->linear_destroy(rig->device, linear);
}

/* A backend may keep a scale from one call to the next. */
static void check_changing_sizes(struct rig *rig, const void *argument)
{
    static const float bounds[] = {1, 1, 4, 0x1p20f, 0x1p-20f, 0x1p-21f};
    const struct linear_shape *shape = argument;
    struct linear_spec spec = spec_of(rig, shape);
    int spare = rig->ops->linear_needs(rig->device, &spec).spare_columns;
    struct linear *linear = create(rig, &spec, shape->rows);
    if (!linear)
        return;
    rig->ops->linear_refresh(rig->device, linear);
    struct matrix low = rig_matrix(rig, shape->rows, shape->rank, 0, 1);
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        struct matrix x = rig_matrix(rig, shape->rows, spec.inputs, spare, bounds[i]);
        struct matrix dy = rig_matrix(rig, shape->rows, shape->outputs[0], spare, bounds[i]);
        struct matrix y = rig_matrix(rig, shape->rows, shape->outputs[0], 0, 1);
        struct matrix dx = rig_matrix(rig, shape->rows, spec.inputs, 0, 1);
        if (rig->failed)
            break;
        rig->ops->linear_forward(rig->device, linear, x, NULL, low, y);
        rig->ops->linear_backward(rig->device, linear, dy, NULL, low, dx);
        rig_keep_matrix(rig, "y", y);
        rig_keep_matrix(rig, "dx", dx);
    }
    rig->ops->linear_destroy(rig->device, linear);
}

/* In FP8 the first round has no scale to guess from, and the second has. The two outer
 * products only make the `low`s, or their rounding would add to that of the others. */
static void check_gated(struct rig *rig, const void *argument)
{
    const struct linear_shape *shape = argument;
    int rows = shape->rows, hidden = shape->inputs, width = shape->outputs[0];
    struct linear_spec up = spec_of(rig, shape);
    struct linear_spec down = spec_of(
        rig, &(struct linear_shape){.inputs = width, .outputs = {hidden}, .rank = shape->rank});
    int spare = rig->ops->linear_needs(rig->device, &up).spare_columns;
    struct gated gated = {.down = create(rig, &down, rows),
                          .down_low = rig_matrix(rig, rows, shape->rank, 0, 1),
                          .up_low = rig_matrix(rig, rows, linear_low_columns(&up), 0, 1)};
    gated.up = create(rig, &up, rows);
    for (int round = 0; round < 2; round++) {
        struct matrix x = rig_matrix(rig, rows, hidden, spare, 1);
        struct matrix y = rig_matrix(rig, rows, hidden, spare, 1);
        gated.gate_up = rig_matrix(rig, rows, 2 * width, spare, 4);
        gated.activated = rig_matrix(rig, rows, width, spare, 1);
        struct gated back = gated;
        back.activated = rig_matrix(rig, rows, width, spare, 1);
        struct matrix dy = rig_matrix(rig, rows, hidden, spare, 1);
        struct matrix unused = rig_matrix(rig, rows, 2 * width, 0, 1);
        if (rig->failed)
            break;
        rig->ops->linear_refresh(rig->device, gated.up);
        rig->ops->linear_refresh(rig->device, gated.down);
        rig->ops->linear_forward(rig->device, gated.up, x, NULL, gated.up_low, unused);
        gated_forward(rig->device, &gated, y);
        rig->ops->linear_backward(rig->device, gated.down, dy, NULL, gated.down_low, nothing);
        gated_backward(rig->device, &back, x);
        rig_keep_matrix(rig, "y", y);
        rig_keep_matrix(rig, "dx", x);
    }
    keep_gradients(rig, &up);
    keep_gradients(rig, &down);
    rig->ops->linear_destroy(rig->device, gated.up);
    rig->ops->linear_destroy(rig->device, gated.down);
}

static void check_embed(struct rig *rig, const void *argument)
{
    const struct linear_shape *shape = argument;
    struct linear_spec spec = spec_of(rig, shape);
    spec.lookup_only = true;
    const int32_t *ids = rig_indices(rig, shape->rows, 0, shape->outputs[0]);
    struct matrix out = rig_matrix(rig, shape->rows, shape->inputs, 0, 1);
    struct linear *table = create(rig, &spec, shape->rows);
    if (!table)
        return;
    rig->ops->embed(rig->device, table, ids, out);
    rig_keep_matrix(rig, "out", out);
    rig->ops->linear_destroy(rig->device, table);
}

static void check_head_loss(struct rig *rig, const void *argument)
{
    const struct linear_shape *shape = argument;
    int rows = shape->rows, words = shape->outputs[0];
    const int32_t *targets = rig_indices(rig, rows, 0, words);
    struct linear_spec spec = spec_of(rig, shape);
    int spare = rig->ops->linear_needs(rig->device, &spec).spare_columns;
    struct matrix scored = rig_matrix(rig, rows, spec.inputs, spare, 100);
    struct matrix learned = rig_matrix(rig, rows, spec.inputs, spare, 4);
    struct matrix room = rig_matrix(rig, rows, words, spare, 1);
    double *losses = rig_upload(rig, (const double[]){100, 100}, 2 * sizeof(double));
    struct linear *head = create(rig, &spec, rows);
    if (!head)
        return;
    head_loss(rig->device, head, scored, room, targets, false, &losses[0]);
    head_loss(rig->device, head, learned, room, targets, true, &losses[1]);
    rig_keep_double(rig, "the loss of large logits", &losses[0]);
    rig_keep_double(rig, "the loss", &losses[1]);
    rig_keep_matrix(rig, "x", scored);
    rig_keep_matrix(rig, "the gradient", learned);
    rig->ops->linear_destroy(rig->device, head);
}

#define LINEAR(...) check_linear, &(const struct linear_shape){__VA_ARGS__}, EXACT_AS_PRODUCTS
#define GATED(...) check_gated, &(const struct linear_shape){__VA_ARGS__}, EXACT_AS_PRODUCTS

const struct check linear_checks[] = {
    {"linear, three parts",
     LINEAR(.rows = 37, .inputs = 80, .outputs = {96, 48, 48}, .rank = 16, .stored = ELEMENT_BF16),
     true},
    {"linear, one part frozen, bias, f32 file",
     LINEAR(.rows = 131, .inputs = 48, .outputs = {80, 16, 16}, .frozen = {false, true}, .rank = 5,
            .bias = true),
     false},
    {"linear, dropout, f16 file",
     LINEAR(.rows = 29, .inputs = 112, .outputs = {48, 48}, .rank = 8, .dropout = 0.25f,
            .stored = ELEMENT_F16),
     true},
    {"linear, one row, rank 1, no dx",
     LINEAR(.rows = 1, .inputs = 176, .outputs = {64}, .rank = 1, .no_dx = true), false},
    {"linear, deep, many rows", LINEAR(.rows = 1171, .inputs = 2608, .outputs = {16}, .rank = 3),
     false},
    {"linear, deep and wide", LINEAR(.rows = 7, .inputs = 2320, .outputs = {2192, 144}, .rank = 24),
     false},
    {"linear, full panels", LINEAR(.rows = 7, .inputs = 512, .outputs = {2048}, .rank = 16), false},
    {"linear, high rank", LINEAR(.rows = 53, .inputs = 80, .outputs = {144, 48}, .rank = 70),
     false},
    {"linear, wide, one part frozen, rank 8",
     LINEAR(.rows = 83, .inputs = 560, .outputs = {592, 48, 528}, .frozen = {false, true},
            .rank = 8),
     false},
    {"linear, tall, no dx",
     LINEAR(.rows = 2501, .inputs = 32, .outputs = {48}, .rank = 16, .no_dx = true), false},
    {"gated linears", GATED(.rows = 53, .inputs = 48, .outputs = {560, 560}, .rank = 16), true},
    {"gated linears, frozen gates, rank 8",
     GATED(.rows = 1219, .inputs = 16, .outputs = {80, 80}, .frozen = {true}, .rank = 8), false},
    {"linear, no adapter", LINEAR(.rows = 301, .inputs = 144, .outputs = {208}), false},
    {"linear, inputs of changing sizes", check_changing_sizes,
     &(const struct linear_shape){.rows = 257, .inputs = 48, .outputs = {32}, .rank = 16},
     EXACT_AS_PRODUCTS, true},
    {"head", LINEAR(.rows = 23, .inputs = 48, .outputs = {1003}, .exact = true), true},
    {"exact linear, bias, one row",
     LINEAR(.rows = 1, .inputs = 144, .outputs = {96}, .bias = true, .exact = true), false},
    {"embed", check_embed,
     &(const struct linear_shape){
         .rows = 41, .inputs = 48, .outputs = {101}, .exact = true, .stored = ELEMENT_BF16},
     EXACT_AS_F32, true},
    {"head and loss", check_head_loss,
     &(const struct linear_shape){.rows = 37, .inputs = 48, .outputs = {5003}, .exact = true},
     EXACT_AS_ACTIVATIONS, false},
    {0},
};
