/* The adapter rides in the frozen product. With s the adapter's scale, a linear is one matrix
 *
 *     [ W  sB ]        y  = [ x,  low  ] [ W, sB ]^T
 *     [ A   0 ]        dx = [ dy, d_low ] [ W; A ]
 *
 * and `low` and its gradient are made in the spare columns of x and dy, so that no second pass
 * over y or dx adds the adapter's part. The parts' B lie along a diagonal, with zeros around them.
 *
 * FP8 products take only a transposed weight, so there the top row and the transposed left column
 * are two matrices, made from W once and from bf16 copies of A and sB at each refresh. `low` and
 * the adapter's gradients never pass through FP8. */
#include "trainer/cuda/linear.h"

#include <stdlib.h>

#include "trainer/cuda/fp8.h"
#include "trainer/cuda/linear_kernels.h"
#include "trainer/cuda/loader.h"
#include "trainer/cuda/product.h"
#include "trainer/cuda/rows.h"

/* In elements. Rows that start on 128 bytes load fastest, and FP8 needs sizes of 16. */
enum { ROW_MULTIPLE = 64, FP8_ROW_MULTIPLE = 128, FP8_MULTIPLE = 16, VECTOR = 8 };
enum { PAGE_BYTES = 2 << 20 };
static const struct fp8_form weight_form = {.wide_range = false};

struct linear {
    struct linear_spec spec;
    bool fp8;
    int outputs, low_width; /* padded with zeros */
    void *memory;
    struct matrix w;    /* left out in FP8 */
    struct matrix a, b; /* b is sB */
    struct matrix bias;
    /* FP8 only */
    struct matrix forward, backward, rounded_a;
    struct fp8_scale w_scale, a_scale, b_scale, x_scale, dy_scale;
};

static struct matrix padded_matrix(struct block *block, int rows, int columns)
{
    return block_matrix(block, rows, columns, round_up(columns, ROW_MULTIPLE) - columns);
}

static struct matrix fp8_matrix(struct block *block, int rows, int columns)
{
    int stride = round_up(columns, FP8_ROW_MULTIPLE);
    return (struct matrix){block_array(block, (size_t)rows * stride, 1), rows, columns, stride};
}

static struct matrix fp8_columns(struct matrix whole, int first, int count)
{
    return (struct matrix){(char *)whole.data + first, whole.rows, count, whole.stride};
}

static struct matrix f32_matrix(struct block *block, int rows, int columns)
{
    return (struct matrix){block_array(block, (size_t)rows * columns, sizeof(float)), rows, columns,
                           columns};
}

static struct fp8_scale cut_scale(struct block *block)
{
    return (struct fp8_scale){.cells = block_array(block, FP8_SCALE_CELLS, sizeof(float))};
}

static struct matrix with_columns(struct matrix matrix, int columns)
{
    matrix.columns = columns;
    return matrix;
}

static struct linear outline(const struct gpu *gpu, const struct linear_spec *spec)
{
    return (struct linear){.spec = *spec,
                           .fp8 = gpu->fp8 && !spec->exact,
                           .outputs = round_up(linear_outputs(spec), VECTOR),
                           .low_width = round_up(linear_low_columns(spec), FP8_MULTIPLE)};
}

/* Returns the size. */
static size_t cut(const struct device *device, struct linear *self)
{
    struct block block = {device, (uintptr_t)self->memory};
    int inputs = self->spec.inputs, outputs = self->outputs, low = self->low_width;
    if (self->fp8) {
        self->forward = fp8_matrix(&block, outputs, inputs + low);
        self->backward = fp8_matrix(&block, inputs, outputs + low);
        self->a = block_matrix(&block, low, inputs, 0);
        self->b = block_matrix(&block, outputs, low, 0);
        self->rounded_a = fp8_matrix(&block, low, inputs);
        self->w_scale = cut_scale(&block);
        self->a_scale = cut_scale(&block);
        self->b_scale = cut_scale(&block);
        self->x_scale = cut_scale(&block);
        self->dy_scale = cut_scale(&block);
    } else {
        struct matrix whole = padded_matrix(&block, outputs + low, inputs + low);
        struct matrix top = matrix_rows(device, whole, 0, outputs);
        self->w = with_columns(top, inputs);
        self->a = with_columns(matrix_rows(device, whole, outputs, low), inputs);
        self->b = matrix_columns(device, top, inputs, low);
    }
    self->bias = block_matrix(&block, 1, self->spec.parts[0].bias.data ? outputs : 0, 0);
    return block.next - (uintptr_t)self->memory;
}

struct linear_needs gpu_linear_needs(struct device *device, const struct linear_spec *spec)
{
    struct linear trial = outline(gpu_of(device), spec);
    size_t bytes = cut(device, &trial);
    if (bytes > PAGE_BYTES / 2) /* CUDA gives whole pages to all but small requests */
        bytes = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    return (struct linear_needs){bytes, round_up(trial.low_width, ROW_MULTIPLE)};
}

size_t gpu_linear_scratch_bytes(struct gpu *gpu, const struct workload *workload)
{
    struct block block = {&gpu->device, 0};
    int low = round_up(workload->low_rank, FP8_MULTIPLE);
    f32_matrix(&block, workload->widest, low);
    if (workload->dropout)
        padded_matrix(&block, workload->rows, workload->widest);
    if (gpu->fp8)
        fp8_matrix(&block, workload->rows, workload->widest + low);
    return block.next;
}

/* Only a plain head may have any number of outputs, as vocabularies do. */
static int check_sizes(const struct linear *self, struct error *error)
{
    const struct linear_spec *spec = &self->spec;
    int multiple = self->fp8 ? FP8_MULTIPLE : VECTOR;
    bool is_head = spec->exact && !self->low_width && !spec->parts[0].bias.data;
    for (int p = 0; p < spec->part_count; p++)
        if (spec->inputs % multiple || (spec->parts[p].outputs % multiple && !is_head))
            return error_set(error,
                             "the model has a weight of [%d, %d], and on a GPU%s its sizes must be "
                             "multiples of %d",
                             spec->parts[p].outputs, spec->inputs, self->fp8 ? " in FP8" : "",
                             multiple);
    return 0;
}

static void load(struct gpu *gpu, const struct linear *self, struct matrix w)
{
    for (int p = 0; p < self->spec.part_count; p++) {
        const struct linear_part *part = &self->spec.parts[p];
        int first = linear_place(&self->spec, p).output;
        loader_send(gpu, part->weight, matrix_rows(&gpu->device, w, first, part->outputs));
        if (part->bias.data)
            loader_send(gpu, part->bias,
                        matrix_columns(&gpu->device, self->bias, first, part->outputs));
    }
}

static int load_fp8(struct gpu *gpu, struct linear *self, struct error *error)
{
    int inputs = self->spec.inputs;
    size_t bytes = (size_t)self->outputs * inputs * element_bytes(gpu->device.type);
    struct matrix w = {gpu_allocate(&gpu->device, bytes, error), self->outputs, inputs, inputs};
    if (!w.data)
        return -1;
    load(gpu, self, w);
    gpu_fp8_round(gpu, w, weight_form, &self->w_scale, self->forward);
    gpu_fp8_transpose(gpu, fp8_columns(self->forward, 0, inputs), self->backward);
    gpu_release(&gpu->device, w.data);
    return 0;
}

static int fill(struct gpu *gpu, struct linear *self, struct error *error)
{
    struct device *device = &gpu->device;
    if (check_sizes(self, error) < 0 ||
        !(self->memory = gpu_allocate(device, cut(device, self), error)))
        return -1;
    cut(device, self);
    if (!self->fp8)
        load(gpu, self, self->w);
    else if (load_fp8(gpu, self, error) < 0)
        return -1;
    return gpu_result(gpu, error);
}

struct linear *gpu_linear_create(struct device *device, const struct linear_spec *spec,
                                 struct error *error)
{
    struct linear *self = xcalloc(1, sizeof *self);
    *self = outline(gpu_of(device), spec);
    if (fill(gpu_of(device), self, error) == 0)
        return self;
    gpu_linear_destroy(device, self);
    return NULL;
}

void gpu_linear_destroy(struct device *device, struct linear *linear)
{
    if (linear)
        gpu_release(device, linear->memory);
    free(linear);
}

/* The diagonal of a matrix like sB, with elements of this size. */
static struct adapter_pieces b_pieces(const struct linear_spec *spec, struct matrix like_b,
                                      size_t size)
{
    struct adapter_pieces pieces = {0};
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        char *corner = (char *)like_b.data + ((size_t)at.output * like_b.stride + at.low) * size;
        if (spec->parts[p].adapted)
            pieces.of[pieces.count++] = (struct adapter_piece){
                at.b, {corner, spec->parts[p].outputs, spec->rank, like_b.stride}, spec->scale};
    }
    return pieces;
}

void gpu_linear_refresh(struct device *device, struct linear *self)
{
    struct gpu *gpu = gpu_of(device);
    const struct linear_spec *spec = &self->spec;
    struct adapter_pieces pieces = b_pieces(spec, self->b, element_bytes(device->type));
    pieces.of[pieces.count++] =
        (struct adapter_piece){0, matrix_rows(device, self->a, 0, linear_low_columns(spec)), 1};
    gpu_pieces_set(gpu, pieces, spec->values);
    if (!self->fp8)
        return;
    gpu_fp8_round(gpu, self->a, weight_form, &self->a_scale, self->rounded_a);
    gpu_fp8_transpose(gpu, self->rounded_a,
                      fp8_columns(self->backward, self->outputs, self->low_width));
    gpu_fp8_round(gpu, self->b, weight_form, &self->b_scale,
                  fp8_columns(self->forward, spec->inputs, self->low_width));
}

static struct operand plain(const struct gpu *gpu, struct matrix matrix)
{
    return (struct operand){.matrix = matrix,
                            .type = gpu->device.type == ELEMENT_F32 ? CUDA_R_32F : CUDA_R_16BF};
}

static struct operand turned(const struct gpu *gpu, struct matrix matrix)
{
    struct operand operand = plain(gpu, matrix);
    operand.transposed = true;
    return operand;
}

static struct operand in_f32(struct matrix matrix)
{
    return (struct operand){.matrix = matrix, .type = CUDA_R_32F};
}

static void multiply(struct gpu *gpu, struct operand a, struct operand b, struct matrix out)
{
    product_run(gpu, (struct product){.a = a, .b = b, .out = plain(gpu, out)});
}

/* `in` is x or dy, with or without its spare columns. Gradients take the form of wider range, and
 * the more exact sums. */
static void multiply_fp8(struct gpu *gpu, struct linear *self, bool is_forward, struct matrix in,
                         struct matrix out)
{
    struct block scratch = gpu_scratch(gpu);
    struct matrix rounded = fp8_matrix(&scratch, in.rows, in.columns);
    struct fp8_form form = {.wide_range = !is_forward,
                            .tail = is_forward ? self->spec.inputs : self->outputs,
                            .head_scale = self->w_scale.cells,
                            .tail_scale = (is_forward ? self->b_scale : self->a_scale).cells};
    struct fp8_scale *scale = is_forward ? &self->x_scale : &self->dy_scale;
    if (!gpu_scratch_fits(gpu, &scratch))
        return;
    gpu_fp8_round(gpu, in, form, scale, rounded);
    struct matrix weight = with_columns(is_forward ? self->forward : self->backward, in.columns);
    cudaDataType type = form.wide_range ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3;
    product_run(gpu, (struct product){.a = {rounded, type, false, scale->cells},
                                      .b = {weight, CUDA_R_8F_E4M3, true, self->w_scale.cells},
                                      .out = plain(gpu, out),
                                      .bias = is_forward ? self->bias.data : NULL,
                                      .fast_sums = is_forward});
}

static struct matrix spare_of(const struct gpu *gpu, const struct linear *self, struct matrix of)
{
    return matrix_columns(&gpu->device, of, of.columns, self->low_width);
}

/* A stride has room for whole vectors. */
static struct matrix whole_vectors(struct matrix matrix)
{
    return with_columns(matrix, round_up(matrix.columns, VECTOR));
}

/* Under dropout each part sees its own x, so the parts go one by one. */
struct dropped_part {
    struct dropout dropout;
    struct part_place at;
    struct matrix like_x; /* scratch */
};

/* Returns whether there is anything to do for this part. */
static bool start_part(struct gpu *gpu, const struct linear_spec *spec, int part,
                       const uint64_t *row_keys, int rows, struct dropped_part *found)
{
    struct block scratch = gpu_scratch(gpu);
    *found = (struct dropped_part){{row_keys, spec->parts[part].adapter_id, spec->dropout},
                                   linear_place(spec, part),
                                   padded_matrix(&scratch, rows, spec->inputs)};
    return spec->parts[part].adapted && gpu_scratch_fits(gpu, &scratch);
}

static void make_dropped_low(struct gpu *gpu, const struct linear *self, struct matrix x,
                             const uint64_t *row_keys, struct matrix low)
{
    const struct linear_spec *spec = &self->spec;
    for (int p = 0; p < spec->part_count; p++) {
        struct dropped_part part;
        if (!start_part(gpu, spec, p, row_keys, x.rows, &part))
            continue;
        bool is_last = part.at.low + spec->rank == linear_low_columns(spec);
        int width = is_last ? low.columns - part.at.low : spec->rank; /* zeroes the padding */
        gpu_drop(gpu, x, part.dropout, false, part.like_x);
        multiply(gpu, plain(gpu, part.like_x),
                 turned(gpu, matrix_rows(&gpu->device, self->a, part.at.low, width)),
                 matrix_columns(&gpu->device, low, part.at.low, width));
    }
}

void gpu_linear_forward(struct device *device, struct linear *self, struct matrix x,
                        const uint64_t *row_keys, struct matrix low, struct matrix y)
{
    struct gpu *gpu = gpu_of(device);
    if (self->low_width) {
        struct matrix spare = spare_of(gpu, self, x);
        if (row_keys)
            make_dropped_low(gpu, self, x, row_keys, spare);
        else
            multiply(gpu, plain(gpu, x), turned(gpu, self->a), spare);
        gpu_gather(device, spare, NULL, whole_vectors(low));
    }
    x.columns += self->low_width;
    if (self->fp8)
        multiply_fp8(gpu, self, true, x, y);
    else
        product_run(gpu, (struct product){.a = plain(gpu, x),
                                          .b = turned(gpu, with_columns(self->w, x.columns)),
                                          .out = plain(gpu, whole_vectors(y)),
                                          .bias = self->bias.data});
}

/* One product reads dy once for all parts, and only its diagonal is used. */
static void add_b_gradient(struct gpu *gpu, const struct linear *self, struct matrix dy,
                           struct matrix low)
{
    struct block scratch = gpu_scratch(gpu);
    struct matrix sums = f32_matrix(&scratch, dy.columns, low.columns);
    if (!gpu_scratch_fits(gpu, &scratch))
        return;
    product_run(gpu,
                (struct product){.a = turned(gpu, dy), .b = plain(gpu, low), .out = in_f32(sums)});
    gpu_pieces_add(gpu, b_pieces(&self->spec, sums, sizeof(float)), self->spec.gradients);
}

static void add_dropped_dx(struct gpu *gpu, const struct linear *self, const uint64_t *row_keys,
                           struct matrix d_low, struct matrix dx)
{
    const struct linear_spec *spec = &self->spec;
    for (int p = 0; p < spec->part_count; p++) {
        struct dropped_part part;
        if (!start_part(gpu, spec, p, row_keys, dx.rows, &part))
            continue;
        multiply(gpu, plain(gpu, matrix_columns(&gpu->device, d_low, part.at.low, spec->rank)),
                 plain(gpu, matrix_rows(&gpu->device, self->a, part.at.low, spec->rank)),
                 part.like_x);
        gpu_drop(gpu, part.like_x, part.dropout, true, dx);
    }
}

void gpu_linear_backward(struct device *device, struct linear *self, struct matrix dy,
                         const uint64_t *row_keys, struct matrix low, struct matrix dx)
{
    struct gpu *gpu = gpu_of(device);
    if (self->low_width) {
        struct matrix spare = spare_of(gpu, self, dy);
        add_b_gradient(gpu, self, dy, whole_vectors(low));
        multiply(gpu, plain(gpu, dy), plain(gpu, self->b), spare);
        gpu_gather(device, spare, NULL, whole_vectors(low));
    }
    if (!dx.data)
        return;
    dy.columns = self->outputs + (row_keys ? 0 : self->low_width);
    if (self->fp8)
        multiply_fp8(gpu, self, false, dy, dx);
    else
        multiply(gpu, plain(gpu, dy), plain(gpu, matrix_rows(device, self->w, 0, dy.columns)), dx);
    if (row_keys)
        add_dropped_dx(gpu, self, row_keys, low, dx);
}

static void add_a_gradient(struct gpu *gpu, const struct linear_spec *spec, size_t at,
                           struct matrix x, struct matrix d_low)
{
    struct matrix gradient = {spec->gradients + at, d_low.columns, x.columns, x.columns};
    product_run(gpu, (struct product){.a = turned(gpu, d_low),
                                      .b = plain(gpu, x),
                                      .out = in_f32(gradient),
                                      .adds = true});
}

void gpu_linear_backward_a(struct device *device, struct linear *self, struct matrix x,
                           const uint64_t *row_keys, struct matrix d_low)
{
    struct gpu *gpu = gpu_of(device);
    const struct linear_spec *spec = &self->spec;
    if (!row_keys) {
        add_a_gradient(gpu, spec, 0, x, d_low);
        return;
    }
    for (int p = 0; p < spec->part_count; p++) {
        struct dropped_part part;
        if (!start_part(gpu, spec, p, row_keys, x.rows, &part))
            continue;
        gpu_drop(gpu, x, part.dropout, false, part.like_x);
        add_a_gradient(gpu, spec, part.at.a, part.like_x,
                       matrix_columns(device, d_low, part.at.low, spec->rank));
    }
}

void gpu_embed(struct device *device, struct linear *table, const int32_t *ids, struct matrix out)
{
    gpu_gather(device, table->w, ids, out);
}
