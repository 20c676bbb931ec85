/* Numbers in a model's config.json. `*value` comes in as the default, or as 0 if there is none. */
#pragma once

#include "base/error.h"
#include "trainer/data/json_fields.h"

int config_size(const json_t *json, const char *key, int max, int *value, struct error *error);
int config_positive(const json_t *json, const char *key, float *value, struct error *error);
