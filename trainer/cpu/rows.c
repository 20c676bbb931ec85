#include "trainer/cpu/rows.h"

#include "trainer/cpu/fetch.h"
#include "trainer/cpu/quick.h"

ELEMENT void convert(enum element_type from_type, enum element_type to_type, const void *from,
                     void *to, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        element_set(to, to_type, i, element_get(from, from_type, i));
}

VECTORISED static void convert_any(void *to, enum element_type to_type, struct host_array from,
                                   size_t count)
{
    if (from.type == to_type)
        memcpy(to, from.data, count * element_bytes(to_type));
    else if (from.type == ELEMENT_F32)
        convert(ELEMENT_F32, ELEMENT_BF16, from.data, to, count);
    else if (from.type == ELEMENT_BF16)
        convert(ELEMENT_BF16, ELEMENT_F32, from.data, to, count);
    else if (to_type == ELEMENT_BF16)
        convert(ELEMENT_F16, ELEMENT_BF16, from.data, to, count);
    else
        convert(ELEMENT_F16, ELEMENT_F32, from.data, to, count);
}

void cpu_convert(void *to, enum element_type to_type, struct host_array from, size_t count)
{
    convert_any(to, to_type, from, count);
}

ELEMENT void scale(enum element_type type, struct operand of, float factor)
{
    for (int row = 0; row < of.rows; row++) {
        void *values = operand_at(of, row, 0);
#pragma omp simd
        for (int i = 0; i < of.columns; i++)
            element_set(values, type, i, element_get(values, type, i) * factor);
    }
}

VECTORISED static void scale_any(struct operand of, float factor)
{
    BY_TYPE(scale, of.type, of, factor);
}

void cpu_scale(struct operand of, float factor)
{
    scale_any(of, factor);
}

void cpu_gather(struct device *device, struct matrix from, const int32_t *picks, struct matrix to)
{
    size_t bytes = to.columns * element_bytes(device->type);
    for (int row = 0; row < to.rows; row++) {
        int pick = picks ? picks[row] : row;
        if (pick < 0)
            memset(row_at(device, to, row), 0, bytes);
        else
            memcpy(row_at(device, to, row), row_at(device, from, pick), bytes);
    }
}

/* Rows are too short for the processor to see the next one coming. */
ELEMENT void fetch_row(const struct device *device, struct matrix of, int row)
{
    if (of.data && row < of.rows)
        fetch_bytes(row_at(device, of, row), of.columns * element_bytes(device->type));
}

ELEMENT void norm_forward(enum element_type type, int count, const void *x, const void *branch,
                          const float *weight, float epsilon, void *sum, void *y)
{
    if (branch) {
#pragma omp simd
        for (int i = 0; i < count; i++)
            element_set(sum, type, i, element_get(x, type, i) + element_get(branch, type, i));
        x = sum;
    }
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < count; i++)
        squares += element_get(x, type, i) * element_get(x, type, i);
    float scale = 1 / sqrtf(squares / count + epsilon);
#pragma omp simd
    for (int i = 0; i < count; i++)
        computed_set(y, type, i, element_get(x, type, i) * scale * weight[i]);
}

VECTORISED static void norm_forward_row(enum element_type type, int count, const void *x,
                                        const void *branch, const float *weight, float epsilon,
                                        void *sum, void *y)
{
    BY_TYPE(norm_forward, type, count, x, branch, weight, epsilon, sum, y);
}

void cpu_norm_forward(struct device *device, struct matrix x, struct matrix branch,
                      const float *weight, float epsilon, struct matrix sum, struct matrix y)
{
#pragma omp parallel for if (worth_threads(x))
    for (int row = 0; row < x.rows; row++) {
        fetch_row(device, x, row + 1);
        fetch_row(device, branch, row + 1);
        fetch_row(device, sum, row + 1);
        fetch_row(device, y, row + 1);
        norm_forward_row(device->type, x.columns, row_at(device, x, row),
                         branch.data ? row_at(device, branch, row) : NULL, weight, epsilon,
                         branch.data ? row_at(device, sum, row) : NULL, row_at(device, y, row));
    }
}

ELEMENT void norm_backward(enum element_type type, int count, const void *sum, const float *weight,
                           float epsilon, void *dy, void *d_sum)
{
    float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares, along)
    for (int i = 0; i < count; i++) {
        float x = element_get(sum, type, i);
        squares += x * x;
        along += element_get(dy, type, i) * weight[i] * x;
    }
    float scale = 1 / sqrtf(squares / count + epsilon);
    along *= scale / count;
#pragma omp simd
    for (int i = 0; i < count; i++) {
        float normed = element_get(sum, type, i) * scale;
        float slope = scale * (element_get(dy, type, i) * weight[i] - normed * along);
        computed_set(d_sum, type, i, element_get(d_sum, type, i) + slope);
        computed_set(dy, type, i, normed * weight[i]);
    }
}

VECTORISED static void norm_backward_row(enum element_type type, int count, const void *sum,
                                         const float *weight, float epsilon, void *dy, void *d_sum)
{
    BY_TYPE(norm_backward, type, count, sum, weight, epsilon, dy, d_sum);
}

void cpu_norm_backward(struct device *device, struct matrix sum, const float *weight, float epsilon,
                       struct matrix dy, struct matrix d_sum)
{
#pragma omp parallel for if (worth_threads(sum))
    for (int row = 0; row < sum.rows; row++) {
        fetch_row(device, sum, row + 1);
        fetch_row(device, dy, row + 1);
        fetch_row(device, d_sum, row + 1);
        norm_backward_row(device->type, sum.columns, row_at(device, sum, row), weight, epsilon,
                          row_at(device, dy, row), row_at(device, d_sum, row));
    }
}

/* The bodies of simd loops are functions where they need a struct or an address, since GCC would
 * otherwise keep those in memory and not vectorise. */
ELEMENT void rope_at(enum element_type type, int i, void *firsts, void *seconds, float cosine,
                     float sine)
{
    float first = element_get(firsts, type, i), second = element_get(seconds, type, i);
    rotate_pair(&first, &second, cosine, sine);
    computed_set(firsts, type, i, first);
    computed_set(seconds, type, i, second);
}

ELEMENT void rope(enum element_type type, void *row, int columns, int half, const float *table,
                  float direction)
{
    const float *sines = table + half;
    for (int head = 0; head < columns; head += 2 * half) {
        char *firsts = (char *)row + head * element_bytes(type);
        char *seconds = firsts + half * element_bytes(type);
#pragma omp simd
        for (int i = 0; i < half; i++)
            rope_at(type, i, firsts, seconds, table[i], direction * sines[i]);
    }
}

VECTORISED static void rope_row(enum element_type type, void *row, int columns, int half,
                                const float *table, float direction)
{
    BY_TYPE(rope, type, row, columns, half, table, direction);
}

void cpu_rope(struct device *device, struct matrix heads, int head_size, const int32_t *positions,
              const float *table, bool inverse)
{
#pragma omp parallel for if (worth_threads(heads))
    for (int row = 0; row < heads.rows; row++) {
        fetch_row(device, heads, row + 1);
        if (row + 1 < heads.rows)
            fetch_bytes(table + (size_t)positions[row + 1] * head_size, head_size * sizeof *table);
        rope_row(device->type, row_at(device, heads, row), heads.columns, head_size / 2,
                 table + (size_t)positions[row] * head_size, inverse ? -1 : 1);
    }
}

/* One row of SwiGLU's matrices, with the distances in bytes to their next rows. */
struct swiglu_row {
    char *gates, *ups, *y;
    int count;
    size_t gate_up_step, y_step;
};

static struct swiglu_row swiglu_row_at(const struct device *device, struct matrix gate_up,
                                       struct matrix y, int row)
{
    size_t bytes = element_bytes(device->type);
    char *gates = row_at(device, gate_up, row);
    return (struct swiglu_row){gates,     gates + y.columns * bytes, row_at(device, y, row),
                               y.columns, gate_up.stride * bytes,    y.stride * bytes};
}

/* These matrices are too large for the cache, and the processor alone fetches them too late.
 * Returns the end of the run that starts at `first`. */
ELEMENT int start_run(enum element_type type, struct swiglu_row row, int first)
{
    enum { RUN = 128 };
    size_t bytes = element_bytes(type);
    fetch_bytes(row.gates + row.gate_up_step + first * bytes, RUN * bytes);
    fetch_bytes(row.ups + row.gate_up_step + first * bytes, RUN * bytes);
    fetch_bytes(row.y + row.y_step + first * bytes, RUN * bytes);
    return smaller(first + RUN, row.count);
}

ELEMENT void swiglu_forward(enum element_type type, struct swiglu_row row)
{
    const void *gates = row.gates, *ups = row.ups;
    void *y = row.y;
    for (int first = 0, end; first < row.count; first = end) {
        end = start_run(type, row, first);
#pragma omp simd
        for (int i = first; i < end; i++)
            computed_set(y, type, i,
                         swiglu_value(element_get(gates, type, i), element_get(ups, type, i)));
    }
}

VECTORISED static void swiglu_forward_row(enum element_type type, struct swiglu_row row)
{
    BY_TYPE(swiglu_forward, type, row);
}

void cpu_swiglu_forward(struct device *device, struct matrix gate_up, struct matrix y)
{
#pragma omp parallel for if (worth_threads(y))
    for (int row = 0; row < y.rows; row++)
        swiglu_forward_row(device->type, swiglu_row_at(device, gate_up, y, row));
}

ELEMENT void swiglu_backward_at(enum element_type type, int i, void *gates, void *ups, void *dy)
{
    struct swiglu_gradient slopes = swiglu_slopes(
        element_get(gates, type, i), element_get(ups, type, i), element_get(dy, type, i));
    computed_set(gates, type, i, slopes.d_gate);
    computed_set(ups, type, i, slopes.d_up);
    computed_set(dy, type, i, slopes.value);
}

ELEMENT void swiglu_backward(enum element_type type, struct swiglu_row row)
{
    void *gates = row.gates, *ups = row.ups, *dy = row.y;
    for (int first = 0, end; first < row.count; first = end) {
        end = start_run(type, row, first);
#pragma omp simd
        for (int i = first; i < end; i++)
            swiglu_backward_at(type, i, gates, ups, dy);
    }
}

VECTORISED static void swiglu_backward_row(enum element_type type, struct swiglu_row row)
{
    BY_TYPE(swiglu_backward, type, row);
}

void cpu_swiglu_backward(struct device *device, struct matrix gate_up, struct matrix dy)
{
#pragma omp parallel for if (worth_threads(dy))
    for (int row = 0; row < dy.rows; row++)
        swiglu_backward_row(device->type, swiglu_row_at(device, gate_up, dy, row));
}
