#include "trainer/models/llama_config.h"

#include <math.h>

#include "trainer/models/config.h"

static int read_sizes(const json_t *json, struct llama_config *config, struct error *error)
{
    if (config_size(json, "hidden_size", 1 << 16, &config->hidden, error) < 0 ||
        config_size(json, "intermediate_size", 1 << 19, &config->ffn, error) < 0 ||
        config_size(json, "num_hidden_layers", 1 << 10, &config->layers, error) < 0 ||
        config_size(json, "num_attention_heads", 1 << 9, &config->heads, error) < 0 ||
        config_size(json, "vocab_size", 1 << 22, &config->vocabulary, error) < 0 ||
        config_size(json, "max_position_embeddings", 1 << 30, &config->max_positions, error) < 0)
        return -1;
    config->kv_heads = config->heads;
    config->head_size = config->hidden / config->heads;
    if (config_size(json, "num_key_value_heads", config->heads, &config->kv_heads, error) < 0 ||
        config_size(json, "head_dim", 1 << 10, &config->head_size, error) < 0)
        return -1;
    if (config->heads % config->kv_heads)
        return error_set(error, "num_key_value_heads must divide num_attention_heads");
    return config->head_size % 2 ? error_set(error, "head_dim must be even") : 0;
}

static int refuse_partial_rope(const json_t *json, struct error *error)
{
    const json_t *part = field_get(json, "partial_rotary_factor");
    if (part && json_number_value(part) != 1)
        return error_set(error, "partial_rotary_factor is not supported");
    return 0;
}

/* transformers 4 writes rope_theta and rope_scaling; version 5 puts both in rope_parameters. */
static int read_rope(const json_t *json, struct llama_config *config, struct error *error)
{
    const char *key = field_is_set(json, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const json_t *rope = field_get(json, key);
    if (rope && !json_is_object(rope))
        return error_set(error, "%s must be an object", key);
    if (refuse_partial_rope(json, error) < 0 || refuse_partial_rope(rope, error) < 0 ||
        config_positive(json, "rope_theta", &config->theta, error) < 0 ||
        config_positive(rope, "rope_theta", &config->theta, error) < 0)
        return -1;
    const char *type = field_text(rope, field_get(rope, "rope_type") ? "rope_type" : "type");
    if (!*type || strcmp(type, "default") == 0)
        return 0;
    if (strcmp(type, "llama3") != 0)
        return error_set(error, "rope_type '%s' is not supported, only 'default' and 'llama3'",
                         type);
    config->original_positions = (float)config->max_positions;
    if (config_positive(rope, "factor", &config->rope_factor, error) < 0 ||
        config_positive(rope, "low_freq_factor", &config->low_frequency, error) < 0 ||
        config_positive(rope, "high_freq_factor", &config->high_frequency, error) < 0 ||
        config_positive(rope, "original_max_position_embeddings", &config->original_positions,
                        error) < 0)
        return error_prefix(error, "%s", key);
    return 0;
}

static int refuse_variants(const json_t *json, struct error *error)
{
    static const char *const unsupported[] = {"quantization_config", "attention_dropout",
                                              "sliding_window", "rope_interleaved", "auto_map"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (field_is_set(json, unsupported[i]))
            return error_set(error, "%s is not supported", unsupported[i]);
    if (field_get(json, "hidden_act") && !field_is(json, "hidden_act", "silu"))
        return error_set(error, "hidden_act '%s' is not supported, only 'silu'",
                         field_text(json, "hidden_act"));
    const char *class = json_string_value(json_array_get(field_get(json, "architectures"), 0));
    if (class && strcasecmp(class, "LlamaForCausalLM") != 0)
        return error_set(error, "the architecture %s is not supported, only LlamaForCausalLM",
                         class);
    return 0;
}

int llama_config_parse(const json_t *json, struct llama_config *config, struct error *error)
{
    *config = (struct llama_config){
        .max_positions = 2048,
        .epsilon = 1e-6f,
        .theta = 10000,
        .tied = field_is_set(json, "tie_word_embeddings"),
        .attention_bias = field_is_set(json, "attention_bias"),
        .mlp_bias = field_is_set(json, "mlp_bias"),
    };
    if (refuse_variants(json, error) < 0 || read_sizes(json, config, error) < 0 ||
        config_positive(json, "rms_norm_eps", &config->epsilon, error) < 0)
        return -1;
    return read_rope(json, config, error);
}

static float frequency_of(const struct llama_config *config, int pair)
{
    float frequency = 1 / powf(config->theta, (float)(2 * pair) / (float)config->head_size);
    if (config->rope_factor == 0)
        return frequency;
    float turns = config->original_positions * frequency / (2 * (float)M_PI);
    if (turns >= config->high_frequency)
        return frequency;
    if (turns <= config->low_frequency)
        return frequency / config->rope_factor;
    float kept = (turns - config->low_frequency) / (config->high_frequency - config->low_frequency);
    return frequency * (kept + (1 - kept) / config->rope_factor);
}

/* Angles are rounded to f32, as they were when the model was trained. */
void llama_rope_table(const struct llama_config *config, int positions, float *table)
{
    int half = config->head_size / 2;
    for (int pair = 0; pair < half; pair++) {
        float frequency = frequency_of(config, pair);
        for (int position = 0; position < positions; position++) {
            float *row = table + (size_t)position * config->head_size;
            row[pair] = cosf((float)position * frequency);
            row[half + pair] = sinf((float)position * frequency);
        }
    }
}
