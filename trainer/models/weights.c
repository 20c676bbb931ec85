#include "trainer/models/weights.h"

#include <stdlib.h>

#include "base/strv.h"

int weights_adopt(struct weights *weights, struct safetensors *file)
{
    if (!file)
        return -1;
    size_t count;
    safetensors_list(file, &count);
    *weights = (struct weights){file, xcalloc(count + 1, sizeof(bool))};
    return 0;
}

void weights_close(struct weights *weights)
{
    if (weights->file)
        safetensors_close(weights->file);
    free(weights->taken);
}

static bool has_shape(const struct stored_tensor *tensor, int rows, int columns)
{
    if (rows == 0)
        return columns ? tensor->dims == 1 && tensor->shape[0] == columns : tensor->dims == 0;
    double length = 1;
    for (int i = 1; i < tensor->dims; i++)
        length *= (double)tensor->shape[i];
    return tensor->dims >= 2 && tensor->shape[0] == rows && length == columns;
}

int weights_take(void *context, const char *name, int rows, int columns, struct host_array *weight,
                 struct error *error)
{
    struct weights *weights = context;
    const struct stored_tensor *tensor = safetensors_find(weights->file, name);
    if (!tensor)
        return error_set(error, "the tensor %s is missing", name);
    if (tensor->type == STORED_OTHER)
        return error_set(error, "%s has the type %s; only F32, BF16 and F16 are supported", name,
                         tensor->type_name);
    if (!has_shape(tensor, rows, columns))
        return error_set(error, "%s does not have the shape that the config implies, %d x %d", name,
                         rows ? rows : 1, columns);
    size_t count;
    weights->taken[tensor - safetensors_list(weights->file, &count)] = true;
    *weight = (struct host_array){tensor->data, stored_element_type(tensor->type)};
    return 0;
}

int weights_check_all_taken(const struct weights *weights, const char *harmless,
                            struct error *error)
{
    size_t count;
    const struct stored_tensor *tensors = safetensors_list(weights->file, &count);
    for (size_t i = 0; i < count; i++)
        if (!weights->taken[i] && !(harmless && text_ends_with(tensors[i].name, harmless)))
            return error_set(error, "the tensor %s is not supported", tensors[i].name);
    return 0;
}

void weights_widen(struct host_array stored, size_t count, float *values)
{
    for (size_t i = 0; i < count; i++)
        values[i] = element_get(stored.data, stored.type, i);
}

void weights_upload(struct device *device, float *to, struct host_array stored, size_t count)
{
    float *host = xcalloc(count, sizeof *host);
    weights_widen(stored, count, host);
    device->ops->upload(device, to, host, count * sizeof *host);
    free(host);
}
