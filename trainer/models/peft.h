/* Adapters as PEFT keeps them: a folder with a config and a safetensors file. */
#pragma once

#include <jansson.h>

#include "trainer/models/adapter.h"
#include "trainer/models/weights.h"

#define PEFT_WEIGHTS "adapter_model.safetensors"

/* Sets the rank, alpha and targets. Variants of LoRA are refused by name. */
int peft_read_lora(const char *folder, struct arena *arena, struct lora *lora, struct error *error);
/* `values` is a host vector. */
int peft_read(const struct adapter *adapter, const char *folder, float *values,
              struct error *error);
int peft_write(const struct adapter *adapter, const char *base_model, const char *folder,
               const float *values, struct error *error);

/* Parts that serve other forms of file too. The first sets the rank and alpha from a LoraConfig. */
int peft_parse_config(const json_t *config, struct lora *lora, struct error *error);
int peft_take_tensor(struct weights *weights, const char *name, const struct adapter_tensor *tensor,
                     float *values, struct error *error);
struct stored_tensor peft_stored_tensor(const char *name, const struct adapter_tensor *tensor,
                                        const float *values);
