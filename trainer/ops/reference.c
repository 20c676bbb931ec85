#include "trainer/ops/reference.h"

#include <stdlib.h>

#include "trainer/ops/host_memory.h"

#define UNUSED __attribute__((unused))

struct linear {
    struct linear_spec spec;
};

static float *row_of(struct matrix matrix, int row)
{
    return (float *)matrix.data + (size_t)row * matrix.stride;
}

static double dot(const float *a, const float *b, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void add_scaled(float *to, double factor, const float *from, int count)
{
    for (int i = 0; i < count; i++)
        to[i] += (float)(factor * from[i]);
}

static void clear(struct matrix matrix)
{
    for (int row = 0; row < matrix.rows; row++)
        memset(row_of(matrix, row), 0, matrix.columns * sizeof(float));
}

static struct device *open_device(UNUSED const struct device_request *request,
                                  UNUSED struct error *error)
{
    struct device *device = xcalloc(1, sizeof *device);
    *device = (struct device){.ops = &reference_backend,
                              .name = "reference",
                              .type = ELEMENT_F32,
                              .free_bytes = SIZE_MAX,
                              .best_rows = 1024,
                              .best_logit_rows = 1024,
                              .shares_keys = true};
    return device;
}

static void close_device(struct device *device)
{
    free(device);
}

static int download(UNUSED struct device *device, void *host, const void *memory, size_t bytes,
                    UNUSED struct error *error)
{
    memcpy(host, memory, bytes);
    return 0;
}

static size_t workspace_bytes(UNUSED struct device *device, UNUSED const struct workload *workload)
{
    return 0;
}

static int reserve(UNUSED struct device *device, UNUSED const struct workload *workload,
                   UNUSED struct error *error)
{
    return 0;
}

static struct linear_needs linear_needs(UNUSED struct device *device,
                                        UNUSED const struct linear_spec *spec)
{
    return (struct linear_needs){0};
}

static struct linear *linear_create(UNUSED struct device *device, const struct linear_spec *spec,
                                    UNUSED struct error *error)
{
    struct linear *linear = xcalloc(1, sizeof *linear);
    linear->spec = *spec;
    return linear;
}

static void linear_destroy(UNUSED struct device *device, struct linear *linear)
{
    free(linear);
}

static void linear_refresh(UNUSED struct device *device, UNUSED struct linear *linear)
{
}

static float weight_at(const struct linear_spec *spec, int part, int output, int input)
{
    struct host_array weight = spec->parts[part].weight;
    return element_get(weight.data, weight.type, (size_t)output * spec->inputs + input);
}

static float kept(const struct linear_spec *spec, int part, const uint64_t *row_keys, int row,
                  int input)
{
    if (!row_keys)
        return 1;
    return dropout_factor(row_keys[row], spec->parts[part].adapter_id, input, spec->dropout);
}

static void frozen_forward(const struct linear_spec *spec, int part, const float *x, float *y)
{
    struct host_array bias = spec->parts[part].bias;
    for (int o = 0; o < spec->parts[part].outputs; o++) {
        double sum = bias.data ? element_get(bias.data, bias.type, o) : 0;
        for (int i = 0; i < spec->inputs; i++)
            sum += (double)x[i] * weight_at(spec, part, o, i);
        y[o] = (float)sum;
    }
}

static void linear_forward(UNUSED struct device *device, struct linear *linear, struct matrix x,
                           const uint64_t *row_keys, struct matrix low, struct matrix y)
{
    const struct linear_spec *spec = &linear->spec;
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        for (int row = 0; row < x.rows; row++) {
            const float *in = row_of(x, row);
            float *out = row_of(y, row) + at.output;
            frozen_forward(spec, p, in, out);
            for (int r = 0; spec->parts[p].adapted && r < spec->rank; r++) {
                const float *a = spec->values + at.a + r * spec->inputs;
                double sum = 0;
                for (int i = 0; i < spec->inputs; i++)
                    sum += (double)in[i] * kept(spec, p, row_keys, row, i) * a[i];
                row_of(low, row)[at.low + r] = (float)sum;
                for (int o = 0; o < spec->parts[p].outputs; o++)
                    out[o] += (float)(spec->scale * sum * spec->values[at.b + o * spec->rank + r]);
            }
        }
    }
}

static void linear_backward(UNUSED struct device *device, struct linear *linear, struct matrix dy,
                            const uint64_t *row_keys, struct matrix low, struct matrix dx)
{
    const struct linear_spec *spec = &linear->spec;
    int inputs = dx.data ? spec->inputs : 0;
    if (dx.data)
        clear(dx);
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        for (int row = 0; row < dy.rows; row++) {
            const float *d_out = row_of(dy, row) + at.output;
            for (int o = 0; o < spec->parts[p].outputs; o++)
                for (int i = 0; i < inputs; i++)
                    row_of(dx, row)[i] += d_out[o] * weight_at(spec, p, o, i);
            for (int r = 0; spec->parts[p].adapted && r < spec->rank; r++) {
                float *slot = &row_of(low, row)[at.low + r];
                double d_low = 0;
                for (int o = 0; o < spec->parts[p].outputs; o++) {
                    size_t b = at.b + o * spec->rank + r;
                    spec->gradients[b] += spec->scale * d_out[o] * *slot;
                    d_low += (double)spec->scale * d_out[o] * spec->values[b];
                }
                *slot = (float)d_low;
                const float *a = spec->values + at.a + r * spec->inputs;
                for (int i = 0; i < inputs; i++)
                    row_of(dx, row)[i] += *slot * a[i] * kept(spec, p, row_keys, row, i);
            }
        }
    }
}

static void linear_backward_a(UNUSED struct device *device, struct linear *linear, struct matrix x,
                              const uint64_t *row_keys, struct matrix d_low)
{
    const struct linear_spec *spec = &linear->spec;
    for (int p = 0; p < spec->part_count; p++) {
        struct part_place at = linear_place(spec, p);
        for (int r = 0; spec->parts[p].adapted && r < spec->rank; r++)
            for (int row = 0; row < x.rows; row++)
                for (int i = 0; i < spec->inputs; i++)
                    spec->gradients[at.a + r * spec->inputs + i] += row_of(d_low, row)[at.low + r] *
                                                                    row_of(x, row)[i] *
                                                                    kept(spec, p, row_keys, row, i);
    }
}

static void embed(UNUSED struct device *device, struct linear *table, const int32_t *ids,
                  struct matrix out)
{
    for (int row = 0; row < out.rows; row++)
        for (int i = 0; i < out.columns; i++)
            row_of(out, row)[i] = weight_at(&table->spec, 0, ids[row], i);
}

static void gather(UNUSED struct device *device, struct matrix from, const int32_t *picks,
                   struct matrix to)
{
    for (int row = 0; row < to.rows; row++) {
        int pick = picks ? picks[row] : row;
        for (int i = 0; i < to.columns; i++)
            row_of(to, row)[i] = pick < 0 ? 0 : row_of(from, pick)[i];
    }
}

static double inverse_rms(const float *x, int count, float epsilon)
{
    return 1 / sqrt(dot(x, x, count) / count + epsilon);
}

static void norm_forward(UNUSED struct device *device, struct matrix x, struct matrix branch,
                         const float *weight, float epsilon, struct matrix sum, struct matrix y)
{
    for (int row = 0; row < x.rows; row++) {
        for (int i = 0; branch.data && i < x.columns; i++)
            row_of(sum, row)[i] = row_of(x, row)[i] + row_of(branch, row)[i];
        const float *in = row_of(branch.data ? sum : x, row);
        double scale = inverse_rms(in, x.columns, epsilon);
        for (int i = 0; i < x.columns; i++)
            row_of(y, row)[i] = (float)(in[i] * scale * weight[i]);
    }
}

static void norm_backward(UNUSED struct device *device, struct matrix sum, const float *weight,
                          float epsilon, struct matrix dy, struct matrix d_sum)
{
    for (int row = 0; row < sum.rows; row++) {
        const float *in = row_of(sum, row);
        float *d_out = row_of(dy, row);
        double scale = inverse_rms(in, sum.columns, epsilon), along = 0;
        for (int i = 0; i < sum.columns; i++)
            along += d_out[i] * weight[i] * in[i] * scale / sum.columns;
        for (int i = 0; i < sum.columns; i++) {
            double normed = in[i] * scale;
            row_of(d_sum, row)[i] += (float)(scale * (d_out[i] * weight[i] - normed * along));
            d_out[i] = (float)(normed * weight[i]);
        }
    }
}

static void rope(UNUSED struct device *device, struct matrix heads, int head_size,
                 const int32_t *positions, const float *table, bool inverse)
{
    int half = head_size / 2;
    for (int row = 0; row < heads.rows; row++) {
        const float *cosines = table + (size_t)positions[row] * head_size, *sines = cosines + half;
        for (int first = 0; first < heads.columns; first += head_size) {
            float *head = row_of(heads, row) + first;
            for (int i = 0; i < half; i++)
                rotate_pair(&head[i], &head[half + i], cosines[i], inverse ? -sines[i] : sines[i]);
        }
    }
}

/* One head of one query row, and the key rows that it sees. */
struct query {
    int row, column, kv_column, first_key, end_key, shared_keys;
    double log_sum;
};

/* The key after this one; after -1, the first. */
static int next_key(struct query query, int key)
{
    return key + 1 == query.shared_keys ? query.first_key : key + 1;
}

static double score(const struct attention *at, struct query query, int key)
{
    return dot(row_of(at->q, query.row) + query.column, row_of(at->k, key) + query.kv_column,
               at->head_size) /
           sqrt(at->head_size);
}

static struct query query_at(const struct attention *at, int row, int head)
{
    int segment = 0;
    while (at->queries.starts[segment + 1] <= row)
        segment++;
    int later_queries = at->queries.starts[segment + 1] - 1 - row;
    struct query query = {.row = row,
                          .column = head * at->head_size,
                          .kv_column = head / (at->heads / at->kv_heads) * at->head_size,
                          .first_key = at->keys.starts[segment],
                          .end_key =
                              at->keys.starts[segment + 1] - (at->causal ? later_queries : 0),
                          .shared_keys = segment ? at->shared_keys : 0};
    double top = -INFINITY, sum = 0;
    for (int key = next_key(query, -1); key < query.end_key; key = next_key(query, key))
        top = fmax(top, score(at, query, key));
    for (int key = next_key(query, -1); key < query.end_key; key = next_key(query, key))
        sum += exp(score(at, query, key) - top);
    query.log_sum = top + log(sum);
    return query;
}

static void attention_forward(UNUSED struct device *device, const struct attention *at)
{
    clear(at->out);
    for (int row = 0; row < at->q.rows; row++) {
        for (int head = 0; head < at->heads; head++) {
            struct query query = query_at(at, row, head);
            for (int key = next_key(query, -1); key < query.end_key; key = next_key(query, key))
                add_scaled(row_of(at->out, row) + query.column,
                           exp(score(at, query, key) - query.log_sum),
                           row_of(at->v, key) + query.kv_column, at->head_size);
        }
    }
}

static void attention_backward(UNUSED struct device *device, const struct attention *at,
                               struct matrix d_out, struct matrix dq, struct matrix dk,
                               struct matrix dv)
{
    int size = at->head_size;
    clear(dq);
    clear(dk);
    clear(dv);
    for (int row = 0; row < at->q.rows; row++) {
        for (int head = 0; head < at->heads; head++) {
            struct query query = query_at(at, row, head);
            int mine = query.column, kv = query.kv_column;
            const float *d_head = row_of(d_out, row) + mine;
            double mean_slope = dot(d_head, row_of(at->out, row) + mine, size);
            for (int key = next_key(query, -1); key < query.end_key; key = next_key(query, key)) {
                double share = exp(score(at, query, key) - query.log_sum);
                double slope = dot(d_head, row_of(at->v, key) + kv, size);
                double d_score = share * (slope - mean_slope) / sqrt(size);
                add_scaled(row_of(dv, key) + kv, share, d_head, size);
                add_scaled(row_of(dk, key) + kv, d_score, row_of(at->q, row) + mine, size);
                add_scaled(row_of(dq, row) + mine, d_score, row_of(at->k, key) + kv, size);
            }
        }
    }
}

static void swiglu_forward(UNUSED struct device *device, struct matrix gate_up, struct matrix y)
{
    for (int row = 0; row < y.rows; row++) {
        const float *gate = row_of(gate_up, row), *up = gate + y.columns;
        for (int i = 0; i < y.columns; i++)
            row_of(y, row)[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
    }
}

static void swiglu_backward(UNUSED struct device *device, struct matrix gate_up, struct matrix dy)
{
    for (int row = 0; row < dy.rows; row++) {
        float *gate = row_of(gate_up, row), *up = gate + dy.columns, *d_out = row_of(dy, row);
        for (int i = 0; i < dy.columns; i++) {
            struct swiglu_gradient slopes = swiglu_slopes(gate[i], up[i], d_out[i]);
            gate[i] = slopes.d_gate;
            up[i] = slopes.d_up;
            d_out[i] = slopes.value;
        }
    }
}

static void cross_entropy(UNUSED struct device *device, struct matrix logits,
                          const int32_t *targets, bool backward, double *loss)
{
    for (int row = 0; row < logits.rows; row++) {
        float *logit = row_of(logits, row);
        double top = -INFINITY, sum = 0;
        for (int i = 0; i < logits.columns; i++)
            top = fmax(top, logit[i]);
        for (int i = 0; i < logits.columns; i++)
            sum += exp(logit[i] - top);
        *loss += top + log(sum) - logit[targets[row]];
        for (int i = 0; backward && i < logits.columns; i++)
            logit[i] = (float)(exp(logit[i] - top) / sum - (i == targets[row]));
    }
}

struct spread {
    double mean, inverse_deviation;
};

static struct spread spread_of(const float *x, int count, float epsilon)
{
    double mean = 0, variance = 0;
    for (int i = 0; i < count; i++)
        mean += (double)x[i] / count;
    for (int i = 0; i < count; i++)
        variance += (x[i] - mean) * (x[i] - mean) / count;
    return (struct spread){mean, 1 / sqrt(variance + epsilon)};
}

static double standardised(struct spread spread, float x)
{
    return (x - spread.mean) * spread.inverse_deviation;
}

static void layer_norm_forward(UNUSED struct device *device, struct matrix x, struct matrix branch,
                               const float *gate, struct layer_norm norm, struct matrix sum,
                               struct matrix y)
{
    for (int row = 0; row < x.rows; row++) {
        for (int i = 0; branch.data && i < x.columns; i++)
            row_of(sum, row)[i] = row_of(x, row)[i] + (gate ? gate[i] : 1) * row_of(branch, row)[i];
        const float *in = row_of(branch.data ? sum : x, row);
        struct spread spread = spread_of(in, x.columns, norm.epsilon);
        for (int i = 0; i < x.columns; i++)
            row_of(y, row)[i] =
                (float)(standardised(spread, in[i]) * norm.scale[i] + norm.shift[i]);
    }
}

static void layer_norm_backward(UNUSED struct device *device, struct matrix sum, const float *gate,
                                struct layer_norm norm, struct matrix dy, struct matrix d_sum,
                                struct matrix d_branch)
{
    for (int row = 0; row < sum.rows; row++) {
        const float *in = row_of(sum, row);
        float *d_out = row_of(dy, row), *d_in = row_of(d_sum, row);
        struct spread spread = spread_of(in, sum.columns, norm.epsilon);
        double level = dot(d_out, norm.scale, sum.columns) / sum.columns, along = 0;
        for (int i = 0; i < sum.columns; i++)
            along += d_out[i] * norm.scale[i] * standardised(spread, in[i]) / sum.columns;
        for (int i = 0; i < sum.columns; i++) {
            double normed = standardised(spread, in[i]);
            d_in[i] += (float)(spread.inverse_deviation *
                               (d_out[i] * norm.scale[i] - level - normed * along));
            d_out[i] = (float)(normed * norm.scale[i] + norm.shift[i]);
            if (gate)
                row_of(d_branch, row)[i] = gate[i] * d_in[i];
        }
    }
}

static void turn_neighbours(struct matrix heads, int row, struct qk_norm norm, float direction)
{
    float *values = row_of(heads, row);
    for (int i = 0; norm.turns && i < heads.columns; i += 2) {
        const float *turn = norm.turns + (size_t)row * norm.head_size + i % norm.head_size;
        rotate_pair(&values[i], &values[i + 1], turn[0], direction * turn[1]);
    }
}

static void qk_norm_forward(struct device *device, struct matrix x, struct qk_norm norm,
                            struct matrix y)
{
    norm_forward(device, x, (struct matrix){0}, norm.weight, norm.epsilon, x, y);
    for (int row = 0; row < x.rows; row++)
        turn_neighbours(y, row, norm, 1);
}

static void qk_norm_backward(struct device *device, struct matrix x, struct qk_norm norm,
                             struct matrix dy)
{
    struct matrix dx = {xcalloc((size_t)x.rows * x.columns, sizeof(float)), x.rows, x.columns,
                        x.columns};
    for (int row = 0; row < x.rows; row++)
        turn_neighbours(dy, row, norm, -1);
    norm_backward(device, x, norm.weight, norm.epsilon, dy, dx);
    gather(device, dx, NULL, dy);
    free(dx.data);
}

static double plain_activation(enum activation kind, double x)
{
    if (kind == ACTIVATION_GELU_TANH)
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    return kind == ACTIVATION_SILU ? x / (1 + exp(-x)) : x * (1 + erf(x / sqrt(2))) / 2;
}

static void activate(UNUSED struct device *device, enum activation kind, struct matrix x,
                     struct matrix y)
{
    for (int row = 0; row < x.rows; row++)
        for (int i = 0; i < x.columns; i++)
            row_of(y, row)[i] = (float)plain_activation(kind, row_of(x, row)[i]);
}

static void gelu_backward(UNUSED struct device *device, struct matrix x, struct matrix dy)
{
    for (int row = 0; row < x.rows; row++) {
        for (int i = 0; i < x.columns; i++) {
            float in = row_of(x, row)[i];
            row_of(x, row)[i] = row_of(dy, row)[i] * gelu_slope(in, gelu_share(in));
            row_of(dy, row)[i] = (float)plain_activation(ACTIVATION_GELU_TANH, in);
        }
    }
}

static void add(UNUSED struct device *device, struct matrix a, struct matrix b, struct matrix sum)
{
    for (int row = 0; row < a.rows; row++)
        for (int i = 0; i < a.columns; i++)
            row_of(sum, row)[i] = row_of(a, row)[i] + row_of(b, row)[i];
}

static void squared_error(UNUSED struct device *device, struct matrix y, const float *targets,
                          bool backward, double *loss)
{
    double count = (double)y.rows * y.columns;
    for (int row = 0; row < y.rows; row++) {
        for (int i = 0; i < y.columns; i++) {
            double off = row_of(y, row)[i] - *targets++;
            *loss += off * off / count;
            if (backward)
                row_of(y, row)[i] = (float)(2 * off / count);
        }
    }
}

static void sum_squares(UNUSED struct device *device, const float *values, size_t count,
                        double *sum)
{
    *sum = 0;
    for (size_t i = 0; i < count; i++)
        *sum += (double)values[i] * values[i];
}

static void adamw(UNUSED struct device *device, struct adamw_step step, size_t count,
                  const float *gradients, float *values, float *means, float *squares)
{
    for (size_t i = 0; i < count; i++)
        adamw_update(step, gradients[i], &values[i], &means[i], &squares[i]);
}

const struct backend reference_backend = {
    .version = BACKEND_VERSION,
    .name = "reference",
    .open = open_device,
    .close = close_device,
    .allocate = host_allocate,
    .release = host_release,
    .zero = host_zero,
    .upload = host_upload,
    .download = download,
    .workspace_bytes = workspace_bytes,
    .reserve = reserve,
    .linear_needs = linear_needs,
    .linear_create = linear_create,
    .linear_destroy = linear_destroy,
    .linear_refresh = linear_refresh,
    .linear_forward = linear_forward,
    .linear_backward = linear_backward,
    .linear_backward_a = linear_backward_a,
    .embed = embed,
    .gather = gather,
    .norm_forward = norm_forward,
    .norm_backward = norm_backward,
    .rope = rope,
    .attention_forward = attention_forward,
    .attention_backward = attention_backward,
    .swiglu_forward = swiglu_forward,
    .swiglu_backward = swiglu_backward,
    .cross_entropy = cross_entropy,
    .layer_norm_forward = layer_norm_forward,
    .layer_norm_backward = layer_norm_backward,
    .qk_norm_forward = qk_norm_forward,
    .qk_norm_backward = qk_norm_backward,
    .activate = activate,
    .gelu_backward = gelu_backward,
    .add = add,
    .squared_error = squared_error,
    .sum_squares = sum_squares,
    .adamw = adamw,
};
