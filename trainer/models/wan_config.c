#include "trainer/models/wan_config.h"

#include <stdlib.h>

#include "trainer/models/config.h"

static const double longest_period = 10000;

static int read_sizes(const json_t *json, struct wan_config *config, struct error *error)
{
    if (config_size(json, "num_attention_heads", 1 << 7, &config->heads, error) < 0 ||
        config_size(json, "attention_head_dim", 1 << 9, &config->head_size, error) < 0 ||
        config_size(json, "ffn_dim", 1 << 19, &config->ffn, error) < 0 ||
        config_size(json, "num_layers", 1 << 10, &config->layers, error) < 0 ||
        config_size(json, "out_channels", 1 << 8, &config->channels, error) < 0 ||
        config_size(json, "text_dim", 1 << 16, &config->text_dim, error) < 0 ||
        config_size(json, "freq_dim", 1 << 12, &config->time_dim, error) < 0 ||
        config_size(json, "rope_max_seq_len", 1 << 16, &config->max_positions, error) < 0 ||
        (field_get(json, "image_dim") &&
         config_size(json, "image_dim", 1 << 16, &config->image_dim, error) < 0))
        return -1;
    config->dim = config->heads * config->head_size;
    if (config->head_size % 2 || config->time_dim % 2)
        return error_set(error, "attention_head_dim and freq_dim must be even");
    return 0;
}

static bool has_usual_patch(const json_t *json)
{
    json_t *usual = json_pack("[iii]", 1, WAN_PATCH, WAN_PATCH);
    bool same = !field_get(json, "patch_size") || json_equal(field_get(json, "patch_size"), usual);
    json_decref(usual);
    return same;
}

static int refuse_variants(const json_t *json, struct error *error)
{
    if (!field_is(json, "_class_name", "WanTransformer3DModel"))
        return error_set(error, "the class '%s' is not supported, only WanTransformer3DModel",
                         field_text(json, "_class_name"));
    if (field_is_set(json, "quantization_config"))
        return error_set(error, "quantization_config is not supported");
    if (field_get(json, "pos_embed_seq_len"))
        return error_set(error, "pos_embed_seq_len (first and last frame) is not supported");
    if (json_object_get(json, "cross_attn_norm") && !field_is_set(json, "cross_attn_norm"))
        return error_set(error, "cross_attn_norm must be true");
    return has_usual_patch(json) ? 0 : error_set(error, "patch_size must be [1, 2, 2]");
}

static int check_inputs(const json_t *json, const struct wan_config *config, struct error *error)
{
    int inputs = 16;
    if (config_size(json, "in_channels", 1 << 10, &inputs, error) < 0)
        return -1;
    if (inputs != wan_input_channels(config))
        return error_set(error, "in_channels is %d, where Wan 2.1 %s image_dim would have %d",
                         inputs, config->image_dim ? "with" : "without",
                         wan_input_channels(config));
    if (json_number_value(field_get(json, "added_kv_proj_dim")) !=
        (config->image_dim ? config->dim : 0))
        return error_set(error, "added_kv_proj_dim must be %d with image_dim, and null without",
                         config->dim);
    return 0;
}

int wan_config_parse(const json_t *json, struct wan_config *config, struct error *error)
{
    *config = (struct wan_config){.head_size = 128,
                                  .channels = 16,
                                  .text_dim = 4096,
                                  .text_rows = WAN_TEXT_ROWS,
                                  .time_dim = 256,
                                  .max_positions = 1024,
                                  .epsilon = 1e-6f};
    if (refuse_variants(json, error) < 0 || read_sizes(json, config, error) < 0 ||
        config_positive(json, "eps", &config->epsilon, error) < 0)
        return -1;
    return check_inputs(json, config, error);
}

/* The part of a head that tells one axis of a token's place. */
struct axis {
    int length, step; /* places, and tokens from one to the next */
    int first, columns;
};

static void fill_axis(struct axis axis, int tokens, int head_size, float *turns)
{
    float *places = xcalloc((size_t)axis.length * axis.columns + 1, sizeof *places), *next = places;
    for (int place = 0; place < axis.length; place++) {
        for (int i = 0; i < axis.columns; i += 2) {
            double angle = place * pow(longest_period, -(double)i / axis.columns);
            *next++ = (float)cos(angle);
            *next++ = (float)sin(angle);
        }
    }
    for (int token = 0; token < tokens; token++)
        memcpy(turns + (size_t)token * head_size + axis.first,
               places + (size_t)(token / axis.step % axis.length) * axis.columns,
               axis.columns * sizeof *turns);
    free(places);
}

void wan_fill_turns(const struct wan_config *config, struct clip_size size, float *turns)
{
    int down = size.height / WAN_PATCH, across = size.width / WAN_PATCH;
    int side = config->head_size / 6 * 2, time = config->head_size - 2 * side;
    const struct axis axes[] = {{size.frames, down * across, 0, time},
                                {down, across, time, side},
                                {across, 1, time + side, side}};
    for (size_t i = 0; i < COUNT_OF(axes); i++)
        fill_axis(axes[i], wan_tokens(size), config->head_size, turns);
}

/* Cosines, then sines. Angles are rounded to f32, as in diffusers. */
float wan_time_feature(const struct wan_config *config, float timestep, int at)
{
    int half = config->time_dim / 2;
    float angle = timestep * expf((float)-log(longest_period) * (float)(at % half) / (float)half);
    return at < half ? cosf(angle) : sinf(angle);
}
