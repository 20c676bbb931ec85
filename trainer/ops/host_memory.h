/* The op table's memory entries, for devices whose memory is the host's. */
#pragma once

#include "trainer/ops/backend.h"

void *host_allocate(struct device *device, size_t bytes, struct error *error);
void host_release(struct device *device, void *memory);
void host_zero(struct device *device, void *memory, size_t bytes);
void host_upload(struct device *device, void *memory, const void *host, size_t bytes);
