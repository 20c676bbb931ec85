/* The shape of a Wan 2.1 transformer, and the tables that follow from it. */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "trainer/data/clips.h"

/* A token is a patch of 2 x 2 latents of one frame. The mask has a channel for each of the video's
 * frames in a latent frame. */
enum { WAN_PATCH = 2, WAN_PATCH_AREA = 4, WAN_MASK_CHANNELS = 4, WAN_TEXT_ROWS = 512 };

struct wan_config {
    int dim, ffn, layers, heads, head_size;
    int channels; /* of the latents */
    int text_dim, text_rows, time_dim;
    int image_dim; /* 0 for text-to-video */
    int max_positions;
    float epsilon;
};

/* From diffusers' config of a WanTransformer3DModel. What we would compute wrongly is refused. */
int wan_config_parse(const json_t *json, struct wan_config *config, struct error *error);

/* The noisy latents and, for image-to-video, the mask and the condition. */
static inline int wan_input_channels(const struct wan_config *config)
{
    return config->image_dim ? 2 * config->channels + WAN_MASK_CHANNELS : config->channels;
}

static inline int wan_tokens(struct clip_size size)
{
    return size.frames * (size.height / WAN_PATCH) * (size.width / WAN_PATCH);
}

/* [tokens, head_size], as struct qk_norm has them. */
void wan_fill_turns(const struct wan_config *config, struct clip_size size, float *turns);
/* Number `at` of the time_dim features of a timestep from 0 to 1000. */
float wan_time_feature(const struct wan_config *config, float timestep, int at);
