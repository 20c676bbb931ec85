/* Here `low` is scale * dropout(x) A^T, which keeps the scale out of the wide products. */
#include "trainer/cpu/linear.h"

#include <stdlib.h>

#include "trainer/cpu/product.h"
#include "trainer/cpu/rows.h"
#include "trainer/ops/host_memory.h"

enum { CONVERTED_AT_ONCE = 4096 };

struct linear {
    struct linear_spec spec; /* its weights point at `converted`, where there is such a copy */
    void *converted[LINEAR_MAX_PARTS];
    char *biases; /* in the device's type */
};

static size_t weight_count(const struct linear_spec *spec, int part)
{
    return (size_t)spec->parts[part].outputs * spec->inputs;
}

static size_t adapter_count(const struct linear_spec *spec)
{
    return linear_place(spec, spec->part_count).b;
}

static size_t bias_count(const struct linear_spec *spec)
{
    return spec->parts[0].bias.data ? linear_outputs(spec) : 0;
}

size_t cpu_linear_workspace(const struct cpu *cpu, const struct workload *workload)
{
    size_t dropped = workload->dropout ? workload->rows * element_bytes(cpu->device.type) : 0;
    size_t gradient = workload->low_rank * sizeof(float);
    return workload->widest * (dropped > gradient ? dropped : gradient);
}

struct linear_needs cpu_linear_needs(struct device *device, const struct linear_spec *spec)
{
    size_t count = bias_count(spec);
    for (int p = 0; p < spec->part_count; p++) {
        int sharers = host_uses_in_place(device, spec, p) ? cpu_of(device)->local_ranks : 1;
        count += weight_count(spec, p) / sharers;
    }
    return (struct linear_needs){.bytes = count * element_bytes(device->type)};
}

static int convert_weight(struct device *device, struct linear *linear, int part,
                          struct error *error)
{
    size_t count = weight_count(&linear->spec, part);
    struct host_array *weight = &linear->spec.parts[part].weight;
    void *copy = host_allocate(device, count * element_bytes(device->type), error);
    if (!copy)
        return -1;
    cpu_convert(copy, device->type, *weight, count);
    linear->converted[part] = copy;
    *weight = (struct host_array){copy, device->type};
    return 0;
}

struct linear *cpu_linear_create(struct device *device, const struct linear_spec *spec,
                                 struct error *error)
{
    struct linear *linear = xcalloc(1, sizeof *linear);
    linear->spec = *spec;
    size_t size = element_bytes(device->type);
    bool ready = (linear->biases = host_allocate(device, bias_count(spec) * size, error)) != NULL;
    for (int p = 0; ready && bias_count(spec) && p < spec->part_count; p++)
        cpu_convert(linear->biases + linear_place(spec, p).output * size, device->type,
                    spec->parts[p].bias, spec->parts[p].outputs);
    for (int p = 0; ready && p < spec->part_count; p++)
        ready =
            host_uses_in_place(device, spec, p) || convert_weight(device, linear, p, error) == 0;
    if (ready)
        return linear;
    cpu_linear_destroy(device, linear);
    return NULL;
}

void cpu_linear_destroy(struct device *device, struct linear *linear)
{
    if (!linear)
        return;
    for (int p = 0; p < LINEAR_MAX_PARTS; p++)
        host_release(device, linear->converted[p]);
    host_release(device, linear->biases);
    free(linear);
}

void cpu_linear_refresh(struct device *device, struct linear *linear)
{
    (void)device, (void)linear;
}

/* In the device's type. Converting it for each op takes no longer than fetching a copy would. */
static const void *adapter_of(struct device *device, const struct linear_spec *spec)
{
    if (device->type == ELEMENT_F32)
        return spec->values;
    uint16_t *room = cpu_of(device)->adapter;
    size_t count = adapter_count(spec);
#pragma omp parallel for if (count > CONVERTED_AT_ONCE)
    for (size_t at = 0; at < count; at += CONVERTED_AT_ONCE)
        cpu_convert(room + at, ELEMENT_BF16, (struct host_array){spec->values + at, ELEMENT_F32},
                    count - at < CONVERTED_AT_ONCE ? count - at : CONVERTED_AT_ONCE);
    return room;
}

static struct operand columns(const struct device *device, struct matrix matrix, int first,
                              int count)
{
    return operand_of(device, matrix_columns(device, matrix, first, count));
}

struct operand cpu_linear_weight(const struct linear *linear, int p)
{
    const struct linear_part *part = &linear->spec.parts[p];
    return dense(part->weight.data, part->weight.type, part->outputs, linear->spec.inputs);
}

static struct operand adapter_at(const struct device *device, const char *adapter, size_t at,
                                 int rows, int width)
{
    return dense(adapter + at * element_bytes(device->type), device->type, rows, width);
}

struct mask {
    const uint64_t *row_keys;
    uint32_t adapter_id;
    float rate;
};

ELEMENT void drop(enum element_type type, struct mask mask, int row, int count, const void *from,
                  void *to, enum matmul_mode mode)
{
    uint64_t key = mask.row_keys[row];
    if (mode == MATMUL_SET)
        memset(to, 0, count * element_bytes(type));
#pragma omp simd
    for (int i = 0; i < count; i++) {
        float kept =
            element_get(from, type, i) * dropout_factor(key, mask.adapter_id, i, mask.rate);
        element_set(to, type, i, element_get(to, type, i) + kept);
    }
}

VECTORISED static void drop_row(enum element_type type, struct mask mask, int row, int count,
                                const void *from, void *to, enum matmul_mode mode)
{
    BY_TYPE(drop, type, mask, row, count, from, to, mode);
}

static void drop_matrix(const struct device *device, struct mask mask, struct matrix from,
                        struct matrix to, enum matmul_mode mode)
{
#pragma omp parallel for if (worth_threads(from))
    for (int row = 0; row < from.rows; row++)
        drop_row(device->type, mask, row, from.columns, row_at(device, from, row),
                 row_at(device, to, row), mode);
}

static struct matrix scratch_like(struct device *device, struct matrix model)
{
    return (struct matrix){cpu_of(device)->workspace, model.rows, model.columns, model.columns};
}

static bool drops(const struct linear_spec *spec, const uint64_t *row_keys)
{
    return row_keys && spec->dropout > 0;
}

/* One that drops nothing has no keys. */
static struct mask mask_of(const struct linear_spec *spec, int part, const uint64_t *row_keys)
{
    bool masked = drops(spec, row_keys) && spec->parts[part].adapted;
    return (struct mask){masked ? row_keys : NULL, spec->parts[part].adapter_id, spec->dropout};
}

static struct operand dropped(struct device *device, struct mask mask, struct matrix x)
{
    drop_matrix(device, mask, x, scratch_like(device, x), MATMUL_SET);
    return operand_of(device, scratch_like(device, x));
}

/* y = x W^T + (scale x A^T) B^T */
static struct term forward_term(const struct device *device, const struct linear *linear,
                                const void *adapter, int p, struct operand x, struct matrix low)
{
    const struct linear_spec *spec = &linear->spec;
    struct part_place at = linear_place(spec, p);
    struct term term = {
        .a = x, .b = transposed(cpu_linear_weight(linear, p)), .scale = spec->scale};
    if (spec->parts[p].adapted) {
        term.in = transposed(adapter_at(device, adapter, at.a, spec->rank, spec->inputs));
        term.low = columns(device, low, at.low, spec->rank);
        term.out = transposed(adapter_at(device, adapter, at.b, term.b.columns, spec->rank));
    }
    return term;
}

/* dx = dy W + (scale dy B) A, which is the way forward turned round. */
static struct term backward_term(const struct device *device, const struct linear *linear,
                                 const void *adapter, int p, struct matrix dy, struct matrix low)
{
    const struct linear_spec *spec = &linear->spec;
    struct operand mine = columns(device, dy, linear_place(spec, p).output, spec->parts[p].outputs);
    struct term term = forward_term(device, linear, adapter, p, mine, low);
    struct operand in = transposed(term.out);
    term.b = transposed(term.b);
    term.out = transposed(term.in);
    term.in = in;
    return term;
}

/* Without dropout all the adapters see the same input. */
static void find_lows(struct device *device, const struct linear_spec *spec, const void *adapter,
                      struct matrix x, struct matrix low)
{
    int count = linear_low_columns(spec);
    struct term all = {.a = operand_of(device, x),
                       .in = transposed(adapter_at(device, adapter, 0, count, spec->inputs)),
                       .low = columns(device, low, 0, count),
                       .scale = spec->scale};
    product_low(cpu_of(device), &all);
}

void cpu_linear_forward(struct device *device, struct linear *linear, struct matrix x,
                        const uint64_t *row_keys, struct matrix low, struct matrix y)
{
    const struct linear_spec *spec = &linear->spec;
    const void *adapter = adapter_of(device, spec);
    struct operand biases = dense(linear->biases, device->type, 1, y.columns);
    if (linear_low_columns(spec) && !drops(spec, row_keys))
        find_lows(device, spec, adapter, x, low);
    for (int p = 0; p < spec->part_count; p++) {
        int first = linear_place(spec, p).output, count = spec->parts[p].outputs;
        struct term term = forward_term(device, linear, adapter, p, operand_of(device, x), low);
        struct mask mask = mask_of(spec, p, row_keys);
        if (mask.row_keys) {
            struct term masked =
                forward_term(device, linear, adapter, p, dropped(device, mask, x), low);
            product_low(cpu_of(device), &masked);
        }
        term.in.data = NULL;
        if (bias_count(spec))
            term.bias = operand_columns(biases, first, count);
        product_sum(cpu_of(device), &term, 1, columns(device, y, first, count), MATMUL_SET);
    }
}

/* Made transposed, which spares transposing the wide operand. */
static void add_b_gradient(struct cpu *cpu, struct operand low, struct operand d_out,
                           float *gradient)
{
    int rank = low.columns, outputs = d_out.columns;
    const float *sums = (const float *)cpu->workspace;
    product_over_rows(cpu, low, d_out, dense(sums, ELEMENT_F32, rank, outputs), MATMUL_SET);
#pragma omp parallel for if (outputs * rank >= 1 << 15)
    for (int output = 0; output < outputs; output++)
        for (int r = 0; r < rank; r++)
            gradient[(size_t)output * rank + r] += sums[(size_t)r * outputs + output];
}

/* The adapter's part of dx goes through the mask, and so cannot stay in its term. */
static void add_masked(struct device *device, struct term *term, struct mask mask, struct matrix dx,
                       enum matmul_mode mode)
{
    struct matrix slopes = scratch_like(device, dx);
    product_low(cpu_of(device), term);
    product(cpu_of(device), term->low, term->out, operand_of(device, slopes), MATMUL_SET);
    drop_matrix(device, mask, slopes, dx, mode);
    *term = (struct term){.a = term->a, .b = term->b};
}

void cpu_linear_backward(struct device *device, struct linear *linear, struct matrix dy,
                         const uint64_t *row_keys, struct matrix low, struct matrix dx)
{
    struct cpu *cpu = cpu_of(device);
    const struct linear_spec *spec = &linear->spec;
    const void *adapter = adapter_of(device, spec);
    struct term terms[LINEAR_MAX_PARTS];
    enum matmul_mode mode = MATMUL_SET;
    for (int p = 0; p < spec->part_count; p++) {
        struct term *term = &terms[p];
        struct mask mask = mask_of(spec, p, row_keys);
        *term = backward_term(device, linear, adapter, p, dy, low);
        if (!spec->parts[p].adapted)
            continue;
        add_b_gradient(cpu, term->low, term->a, spec->gradients + linear_place(spec, p).b);
        if (!dx.data) {
            product_low(cpu, term);
        } else if (mask.row_keys) {
            add_masked(device, term, mask, dx, mode);
            mode = MATMUL_ADD;
        }
    }
    if (dx.data)
        product_sum(cpu, terms, spec->part_count, operand_of(device, dx), mode);
}

static void add_a_gradient(struct device *device, struct operand d_low, struct operand x,
                           float *gradient)
{
    product_over_rows(cpu_of(device), d_low, x,
                      dense(gradient, ELEMENT_F32, d_low.columns, x.columns), MATMUL_ADD);
}

void cpu_linear_backward_a(struct device *device, struct linear *linear, struct matrix x,
                           const uint64_t *row_keys, struct matrix d_low)
{
    const struct linear_spec *spec = &linear->spec;
    if (!drops(spec, row_keys)) {
        add_a_gradient(device, operand_of(device, d_low), operand_of(device, x), spec->gradients);
        return;
    }
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        struct mask mask = mask_of(spec, p, row_keys);
        if (mask.row_keys)
            add_a_gradient(device, columns(device, d_low, at.low, spec->rank),
                           dropped(device, mask, x), spec->gradients + at.a);
    }
}

void cpu_embed(struct device *device, struct linear *table, const int32_t *ids, struct matrix out)
{
    struct host_array weight = table->spec.parts[0].weight;
    size_t row_bytes = out.columns * element_bytes(weight.type);
    for (int row = 0; row < out.rows; row++) {
        struct host_array entry = {(const char *)weight.data + ids[row] * row_bytes, weight.type};
        cpu_convert(row_at(device, out, row), device->type, entry, out.columns);
    }
}
