/* Adapters as PEFT keeps them: a folder with a config and a safetensors file. */
#pragma once

#include "trainer/models/adapter.h"

#define PEFT_WEIGHTS "adapter_model.safetensors"

/* Sets the rank, alpha and targets. Variants of LoRA are refused by name. */
int peft_read_lora(const char *folder, struct arena *arena, struct lora *lora, struct error *error);
/* `values` is a host vector. */
int peft_read(const struct adapter *adapter, const char *folder, float *values,
              struct error *error);
int peft_write(const struct adapter *adapter, const char *base_model, const char *folder,
               const float *values, struct error *error);
