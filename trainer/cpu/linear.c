/* Here `low` is scale * dropout(x) A^T, which keeps the scale out of the wide products. The frozen
 * product comes last and adds to the adapter's: added to a result that has been rounded to bf16
 * already, a young adapter's small part would be rounded away. */
#include "trainer/cpu/linear.h"

#include <stdlib.h>

#include "trainer/cpu/product.h"
#include "trainer/cpu/rows.h"
#include "trainer/ops/host_memory.h"

struct linear {
    struct linear_spec spec; /* its weights point at `converted`, where there is such a copy */
    void *converted[LINEAR_MAX_PARTS];
    char *adapter; /* `values` in the device's type */
};

static size_t weight_count(const struct linear_spec *spec, int part)
{
    return (size_t)spec->parts[part].outputs * spec->inputs;
}

static size_t adapter_count(const struct linear_spec *spec)
{
    return linear_place(spec, spec->part_count).b;
}

static bool usable_in_place(const struct device *device, const struct linear_spec *spec, int part)
{
    struct host_array weight = spec->parts[part].weight;
    return spec->lookup_only || (weight.type == device->type &&
                                 (uintptr_t)weight.data % element_bytes(weight.type) == 0);
}

size_t cpu_linear_workspace(const struct cpu *cpu, const struct workload *workload)
{
    size_t dropped = workload->dropout ? workload->rows * element_bytes(cpu->device.type) : 0;
    size_t gradient = workload->low_rank * sizeof(float);
    return workload->widest * (dropped > gradient ? dropped : gradient);
}

struct linear_needs cpu_linear_needs(struct device *device, const struct linear_spec *spec)
{
    size_t count = adapter_count(spec);
    for (int p = 0; p < spec->part_count; p++) {
        int sharers = usable_in_place(device, spec, p) ? cpu_of(device)->local_ranks : 1;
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
    linear->adapter =
        host_allocate(device, adapter_count(spec) * element_bytes(device->type), error);
    bool ready = linear->adapter != NULL;
    for (int p = 0; ready && p < spec->part_count; p++)
        ready = usable_in_place(device, spec, p) || convert_weight(device, linear, p, error) == 0;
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
    host_release(device, linear->adapter);
    free(linear);
}

void cpu_linear_refresh(struct device *device, struct linear *linear)
{
    cpu_convert(linear->adapter, device->type,
                (struct host_array){linear->spec.values, ELEMENT_F32},
                adapter_count(&linear->spec));
}

static struct operand whole(const struct device *device, struct matrix matrix)
{
    return (struct operand){matrix.data,    device->type,  matrix.rows,
                            matrix.columns, matrix.stride, 1};
}

static struct operand columns(const struct device *device, struct matrix matrix, int first,
                              int count)
{
    return whole(device, matrix_columns(device, matrix, first, count));
}

static struct operand weight_of(const struct linear *linear, int p)
{
    const struct linear_part *part = &linear->spec.parts[p];
    return dense(part->weight.data, part->weight.type, part->outputs, linear->spec.inputs);
}

static struct operand adapter_at(const struct device *device, const struct linear *linear,
                                 size_t at, int rows, int width)
{
    return dense(linear->adapter + at * element_bytes(device->type), device->type, rows, width);
}

ELEMENT void scale(enum element_type type, void *row, int count, float factor)
{
#pragma omp simd
    for (int i = 0; i < count; i++)
        element_set(row, type, i, element_get(row, type, i) * factor);
}

VECTORISED static void scale_matrix(const struct device *device, struct matrix matrix, float factor)
{
    if (matrix.stride == matrix.columns)
        matrix = (struct matrix){matrix.data, 1, matrix.rows * matrix.columns, 0};
    for (int row = 0; row < matrix.rows; row++)
        BY_TYPE(scale, device->type, row_at(device, matrix, row), matrix.columns, factor);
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

/* Adapters that see the same input, and so share a product: all of them, or one under dropout. */
struct band {
    struct mask mask;
    int low, rank;
    size_t a;
};

static int find_bands(const struct linear_spec *spec, const uint64_t *row_keys,
                      struct band bands[LINEAR_MAX_PARTS])
{
    if (!row_keys || spec->dropout == 0) {
        bands[0] = (struct band){.rank = linear_low_columns(spec)};
        return bands[0].rank > 0;
    }
    int count = 0;
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        struct mask mask = {row_keys, spec->parts[p].adapter_id, spec->dropout};
        if (spec->parts[p].adapted)
            bands[count++] = (struct band){mask, at.low, spec->rank, at.a};
    }
    return count;
}

static struct operand band_input(struct device *device, struct band band, struct matrix x)
{
    if (!band.mask.row_keys)
        return whole(device, x);
    drop_matrix(device, band.mask, x, scratch_like(device, x), MATMUL_SET);
    return whole(device, scratch_like(device, x));
}

void cpu_linear_forward(struct device *device, struct linear *linear, struct matrix x,
                        const uint64_t *row_keys, struct matrix low, struct matrix y)
{
    struct cpu *cpu = cpu_of(device);
    const struct linear_spec *spec = &linear->spec;
    struct band bands[LINEAR_MAX_PARTS];
    int band_count = find_bands(spec, row_keys, bands);
    for (struct band *band = bands; band < bands + band_count; band++)
        product(cpu, band_input(device, *band, x),
                transposed(adapter_at(device, linear, band->a, band->rank, spec->inputs)),
                columns(device, low, band->low, band->rank), MATMUL_SET);
    if (band_count)
        scale_matrix(device, low, spec->scale);

    for (int p = 0; p < spec->part_count; p++) {
        const struct linear_part *part = &spec->parts[p];
        struct part_place at = linear_place(spec, p);
        struct matrix out = matrix_columns(device, y, at.output, part->outputs);
        for (int row = 0; part->bias.data && row < y.rows; row++)
            cpu_convert(row_at(device, out, row), device->type, part->bias, part->outputs);
        struct term terms[2];
        int count = 0;
        if (part->adapted)
            terms[count++] = (struct term){
                columns(device, low, at.low, spec->rank),
                transposed(adapter_at(device, linear, at.b, part->outputs, spec->rank))};
        terms[count++] = (struct term){whole(device, x), transposed(weight_of(linear, p))};
        product_sum(cpu, terms, count, whole(device, out),
                    part->bias.data ? MATMUL_ADD : MATMUL_SET);
    }
}

/* Made transposed, which spares oneDNN from transposing the wide operand. */
static void add_b_gradient(struct cpu *cpu, struct operand low, struct operand d_out,
                           float *gradient)
{
    int rank = low.columns, outputs = d_out.columns;
    const float *sums = (const float *)cpu->workspace;
    product(cpu, transposed(low), d_out, dense(sums, ELEMENT_F32, rank, outputs), MATMUL_SET);
#pragma omp parallel for if (outputs * rank >= 1 << 15)
    for (int output = 0; output < outputs; output++)
        for (int r = 0; r < rank; r++)
            gradient[(size_t)output * rank + r] += sums[(size_t)r * outputs + output];
}

static void find_dx(struct device *device, struct linear *linear, struct matrix dy,
                    const uint64_t *row_keys, struct matrix d_low, struct matrix dx)
{
    const struct linear_spec *spec = &linear->spec;
    struct band bands[LINEAR_MAX_PARTS];
    struct term terms[1 + LINEAR_MAX_PARTS];
    int band_count = find_bands(spec, row_keys, bands), count = 0;
    enum matmul_mode mode = MATMUL_SET;
    for (struct band *band = bands; band < bands + band_count; band++) {
        struct term term = {columns(device, d_low, band->low, band->rank),
                            adapter_at(device, linear, band->a, band->rank, dx.columns)};
        if (band->mask.row_keys) {
            struct matrix slopes = scratch_like(device, dx);
            product_sum(cpu_of(device), &term, 1, whole(device, slopes), MATMUL_SET);
            drop_matrix(device, band->mask, slopes, dx, mode);
            mode = MATMUL_ADD;
        } else {
            terms[count++] = term;
        }
    }
    for (int p = 0; p < spec->part_count; p++)
        terms[count++] =
            (struct term){columns(device, dy, linear_place(spec, p).output, spec->parts[p].outputs),
                          weight_of(linear, p)};
    product_sum(cpu_of(device), terms, count, whole(device, dx), mode);
}

void cpu_linear_backward(struct device *device, struct linear *linear, struct matrix dy,
                         const uint64_t *row_keys, struct matrix low, struct matrix dx)
{
    struct cpu *cpu = cpu_of(device);
    const struct linear_spec *spec = &linear->spec;
    for (int p = 0; p < spec->part_count; p++) {
        if (!spec->parts[p].adapted)
            continue;
        int outputs = spec->parts[p].outputs;
        struct part_place at = linear_place(spec, p);
        struct operand d_out = columns(device, dy, at.output, outputs);
        struct operand mine = columns(device, low, at.low, spec->rank);
        add_b_gradient(cpu_of(device), mine, d_out, spec->gradients + at.b);
        product(cpu, d_out, adapter_at(device, linear, at.b, outputs, spec->rank), mine,
                MATMUL_SET);
    }
    if (low.data)
        scale_matrix(device, low, spec->scale);
    if (dx.data)
        find_dx(device, linear, dy, row_keys, low, dx);
}

void cpu_linear_backward_a(struct device *device, struct linear *linear, struct matrix x,
                           const uint64_t *row_keys, struct matrix d_low)
{
    const struct linear_spec *spec = &linear->spec;
    struct band bands[LINEAR_MAX_PARTS];
    int band_count = find_bands(spec, row_keys, bands);
    for (struct band *band = bands; band < bands + band_count; band++)
        product(cpu_of(device), transposed(columns(device, d_low, band->low, band->rank)),
                band_input(device, *band, x),
                dense(spec->gradients + band->a, ELEMENT_F32, band->rank, spec->inputs),
                MATMUL_ADD);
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
