/* The op table's memory entries, for devices whose memory is the host's. */
#pragma once

#include "trainer/ops/backend.h"

void *host_allocate(struct device *device, size_t bytes, struct error *error);
void host_release(struct device *device, void *memory);
void host_zero(struct device *device, void *memory, size_t bytes);
void host_upload(struct device *device, void *memory, const void *host, size_t bytes);

/* The addresses that host_allocate takes for so many bytes. */
size_t host_span_bytes(size_t bytes);

/* Whether a weight is used where it lies in its mapped file, and not from a converted copy. */
static inline bool host_uses_in_place(const struct device *device, const struct linear_spec *spec,
                                      int part)
{
    struct host_array weight = spec->parts[part].weight;
    return spec->lookup_only || (weight.type == device->type &&
                                 (uintptr_t)weight.data % element_bytes(weight.type) == 0);
}
