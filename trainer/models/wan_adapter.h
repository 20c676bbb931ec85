/* Wan adapters in one safetensors file. We write Wan's own module names with an alpha for each,
 * the one form that both diffusers and ComfyUI read. We also read diffusers' and kohya's forms. */
#pragma once

#include "trainer/models/adapter.h"

#define WAN_ADAPTER_FILE "pytorch_lora_weights.safetensors"

/* `path` is the file, or a folder that has it under the name above. Sets rank, alpha and targets.
 */
int wan_adapter_read_lora(const char *path, struct arena *arena, struct lora *lora,
                          struct error *error);
/* `values` is a host vector. */
int wan_adapter_read(const struct adapter *adapter, const char *path, float *values,
                     struct error *error);
int wan_adapter_write(const struct adapter *adapter, const char *folder, const float *values,
                      struct error *error);
