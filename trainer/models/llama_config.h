/* The shape of a Llama, from transformers' config.json. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

/* No member leaves padding, so the bytes can be fingerprinted. */
struct llama_config {
    int hidden, ffn, layers, heads, kv_heads, head_size, vocabulary, max_positions;
    int tied, attention_bias, mlp_bias;
    float epsilon, theta;
    /* Llama 3.1's stretching of long wavelengths; a factor of 0 turns it off. */
    float rope_factor, low_frequency, high_frequency, original_positions;
};

/* Refuses by name whatever would make transformers compute something else than we do. */
int llama_config_parse(const json_t *json, struct llama_config *config, struct error *error);
/* Fills [positions, head_size], as the rope op reads it. */
void llama_rope_table(const struct llama_config *config, int positions, float *table);
