#include "trainer/check/rig.h"

#include <assert.h>

enum { GUARD_COLUMNS = 8 };
/* Large enough to spoil any result that reads it. */
static const float rubbish = 16384;
/* One wrong element among many hardly moves the norm, so the largest error counts too. */
static const double largest_error_weight = 0.5;

void rig_start(struct rig *rig, struct device *device)
{
    *rig = (struct rig){.device = device, .ops = device->ops};
}

void rig_free(struct rig *rig)
{
    for (int i = 0; i < rig->block_count; i++)
        rig->ops->release(rig->device, rig->blocks[i]);
    arena_free(&rig->arena);
}

bool rig_ok(struct rig *rig, int result)
{
    rig->failed |= result < 0;
    return !rig->failed;
}

float *rig_random(struct rig *rig, size_t count, float bound)
{
    float *values = arena_array(&rig->arena, count, sizeof *values);
    uint64_t key = random_at(0, rig->draws++);
    for (size_t i = 0; i < count; i++)
        values[i] = bf16_to_float(bf16_from_float(bound * (2 * random_unit(key, i) - 1)));
    return values;
}

void *rig_upload(struct rig *rig, const void *host, size_t bytes)
{
    assert(rig->block_count < RIG_MAX_BLOCKS);
    void *memory = rig->failed ? NULL : rig->ops->allocate(rig->device, bytes, &rig->error);
    if (!rig_ok(rig, memory ? 0 : -1))
        return NULL;
    rig->blocks[rig->block_count++] = memory;
    rig->ops->upload(rig->device, memory, host, bytes);
    return memory;
}

float *rig_floats(struct rig *rig, size_t count, float bound)
{
    return rig_upload(rig, rig_random(rig, count, bound), count * sizeof(float));
}

struct matrix rig_matrix(struct rig *rig, int rows, int columns, int spare, float bound)
{
    enum element_type type = rig->device->type;
    int stride = (columns + spare + 7) / 8 * 8 + GUARD_COLUMNS;
    const float *values = rig_random(rig, (size_t)rows * columns, bound);
    void *host = arena_array(&rig->arena, (size_t)rows * stride, element_bytes(type));
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < stride; i++)
            element_set(host, type, row * stride + i,
                        i < columns ? values[row * columns + i] : rubbish);
    void *data = rig_upload(rig, host, (size_t)rows * stride * element_bytes(type));
    return (struct matrix){data, rows, columns, stride};
}

float *rig_keep(struct rig *rig, const char *name, size_t count)
{
    assert(rig->result_count < RIG_MAX_RESULTS);
    float *values = arena_array(&rig->arena, count, sizeof *values);
    rig->results[rig->result_count++] =
        (struct rig_result){arena_strdup(&rig->arena, name), values, count};
    return values;
}

static void fetch(struct rig *rig, void *host, const void *memory, size_t bytes)
{
    if (!rig->failed)
        rig_ok(rig, rig->ops->download(rig->device, host, memory, bytes, &rig->error));
}

void rig_keep_floats(struct rig *rig, const char *name, const float *values, size_t count)
{
    fetch(rig, rig_keep(rig, name, count), values, count * sizeof *values);
}

void rig_keep_double(struct rig *rig, const char *name, const double *value)
{
    double host = 0;
    fetch(rig, &host, value, sizeof host);
    *rig_keep(rig, name, 1) = (float)host;
}

void rig_keep_matrix(struct rig *rig, const char *name, struct matrix matrix)
{
    enum element_type type = rig->device->type;
    size_t count = (size_t)matrix.rows * matrix.stride;
    void *host = arena_array(&rig->arena, count, element_bytes(type));
    float *values = rig_keep(rig, name, (size_t)matrix.rows * matrix.columns);
    fetch(rig, host, matrix.data, count * element_bytes(type));
    for (size_t at = 0; at < count && !rig->failed; at++) {
        int column = (int)(at % matrix.stride);
        if (column < matrix.columns)
            *values++ = element_get(host, type, at);
        else if (column >= matrix.stride - GUARD_COLUMNS && element_get(host, type, at) != rubbish)
            rig_ok(rig, error_set(&rig->error, "%s: memory after a row was overwritten", name));
    }
}

static double relative_error(const struct rig_result *expected, const struct rig_result *actual)
{
    double norm = 0, error_norm = 0, largest = 0, largest_error = 0;
    for (size_t i = 0; i < expected->count; i++) {
        double value = expected->values[i], off = actual->values[i] - value;
        norm += value * value;
        error_norm += off * off;
        largest = fmax(largest, fabs(value));
        largest_error = fmax(largest_error, fabs(off));
    }
    if (!isfinite(error_norm))
        return INFINITY;
    if (error_norm == 0)
        return 0;
    return fmax(sqrt(error_norm / norm), largest_error_weight * largest_error / largest);
}

int rig_compare(const struct rig *expected, const struct rig *actual, double tolerance,
                double *worst, struct error *error)
{
    if (expected->failed || actual->failed)
        return error_set(error, "%s", (actual->failed ? actual : expected)->error.text);
    assert(expected->result_count > 0 && expected->result_count == actual->result_count);
    for (int i = 0; i < expected->result_count; i++) {
        double off = relative_error(&expected->results[i], &actual->results[i]);
        *worst = fmax(*worst, off);
        if (off > tolerance)
            return error_set(error, "%s is off by %.2g, and %.2g is allowed",
                             expected->results[i].name, off, tolerance);
    }
    return 0;
}
