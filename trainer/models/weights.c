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
        return tensor->dims == 1 && tensor->shape[0] == columns;
    return tensor->dims == 2 && tensor->shape[0] == rows && tensor->shape[1] == columns;
}

int weights_take(void *context, const char *name, int rows, int columns, struct host_array *weight,
                 struct error *error)
{
    static const enum element_type types[] = {
        [STORED_F32] = ELEMENT_F32, [STORED_F16] = ELEMENT_F16, [STORED_BF16] = ELEMENT_BF16};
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
    *weight = (struct host_array){tensor->data, types[tensor->type]};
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
