#include "trainer/models/adapter.h"

#include <stdlib.h>

#include "base/strv.h"

int lora_mark_targets(const char *targets, bool (*mark)(void *context, const char *target),
                      void *context, const char *choices, struct error *error)
{
    if (!targets)
        return 0;
    struct strv list = {0};
    strv_split(&list, targets, ", ");
    size_t known = 0;
    while (known < list.count && mark(context, list.items[known]))
        known++;
    int result = 0;
    if (known == 0 || known < list.count)
        result = error_set(error, "cannot adapt '%s': the targets are %s, or attention, mlp or all",
                           list.count ? list.items[known] : targets, choices);
    strv_free(&list);
    return result;
}

static void add_tensor(struct adapter *adapter, const char *module, bool is_b, int rows,
                       int columns)
{
    adapter->tensors =
        xreallocarray(adapter->tensors, adapter->tensor_count + 1, sizeof *adapter->tensors);
    adapter->tensors[adapter->tensor_count++] = (struct adapter_tensor){
        arena_strdup(&adapter->arena, module), is_b, rows, columns, adapter->length};
    adapter->length += (size_t)rows * columns;
}

struct adapter_linear *adapter_declare(struct adapter *adapter, struct linear_spec spec,
                                       const char *const *modules)
{
    struct adapter_linear *linear = arena_array(&adapter->arena, 1, sizeof *linear);
    linear->at = adapter->length;
    spec.rank = adapter->lora.rank;
    spec.scale = spec.rank ? (float)(adapter->lora.alpha / spec.rank) : 0;
    spec.dropout = (float)adapter->lora.dropout;
    for (int p = 0; p < spec.part_count; p++) {
        spec.parts[p].adapter_id = (uint32_t)adapter->tensor_count;
        if (spec.parts[p].adapted)
            add_tensor(adapter, modules[p], false, spec.rank, spec.inputs);
    }
    for (int p = 0; p < spec.part_count; p++)
        if (spec.parts[p].adapted)
            add_tensor(adapter, modules[p], true, spec.parts[p].outputs, spec.rank);
    linear->spec = spec;
    linear->needs = adapter->device->ops->linear_needs(adapter->device, &spec);
    *(adapter->last ? &adapter->last->next : &adapter->first) = linear;
    adapter->last = linear;
    return linear;
}

size_t adapter_bytes(const struct adapter *adapter)
{
    return adapter->length * sizeof(float);
}

size_t adapter_load_bytes(const struct adapter *adapter)
{
    size_t bytes = 2 * adapter_bytes(adapter);
    for (const struct adapter_linear *linear = adapter->first; linear; linear = linear->next)
        bytes += linear->needs.bytes;
    return bytes;
}

int adapter_load(struct adapter *adapter, const volatile int *stop, struct error *error)
{
    struct device *device = adapter->device;
    size_t bytes = adapter->length ? adapter_bytes(adapter) : sizeof(float);
    if (!(adapter->values = device->ops->allocate(device, bytes, error)) ||
        !(adapter->gradients = device->ops->allocate(device, bytes, error)))
        return -1;
    for (struct adapter_linear *linear = adapter->first; linear; linear = linear->next) {
        if (*stop)
            return error_set(error, "stopped");
        linear->spec.values = adapter->values + linear->at;
        linear->spec.gradients = adapter->gradients + linear->at;
        if (!(linear->loaded = device->ops->linear_create(device, &linear->spec, error)))
            return -1;
    }
    adapter_refresh(adapter);
    return 0;
}

void adapter_free(struct adapter *adapter)
{
    struct device *device = adapter->device;
    for (struct adapter_linear *linear = adapter->first; linear; linear = linear->next)
        device->ops->linear_destroy(device, linear->loaded);
    device->ops->release(device, adapter->values);
    device->ops->release(device, adapter->gradients);
    free(adapter->tensors);
    arena_free(&adapter->arena);
}

float *adapter_host_vector(const struct adapter *adapter, struct error *error)
{
    float *host = calloc(adapter->length + 1, sizeof *host);
    if (!host)
        error_write(error, "out of host memory for the adapter");
    return host;
}

void adapter_initial_values(const struct adapter *adapter, uint64_t key, float *host)
{
    for (size_t t = 0; t < adapter->tensor_count; t++) {
        const struct adapter_tensor *tensor = &adapter->tensors[t];
        size_t end = tensor->at + (size_t)tensor->rows * tensor->columns;
        float bound = 1 / sqrtf((float)tensor->columns);
        for (size_t i = tensor->at; !tensor->is_b && i < end; i++)
            host[i] = (2 * random_unit(key, i) - 1) * bound;
    }
}

void adapter_upload(struct adapter *adapter, const void *host)
{
    adapter->device->ops->upload(adapter->device, adapter->values, host, adapter_bytes(adapter));
    adapter_refresh(adapter);
}

void adapter_refresh(struct adapter *adapter)
{
    for (struct adapter_linear *linear = adapter->first; linear; linear = linear->next)
        if (linear_low_columns(&linear->spec) > 0)
            adapter->device->ops->linear_refresh(adapter->device, linear->loaded);
}
