#include "trainer/models/wan_input.h"

/* The streams that come from a clip's key. docs/video.md describes the first two. */
enum { DRAW_LEVEL, DRAW_NOISE, DRAW_DROPOUT };

/* Two standard normal numbers from one draw, by Box and Muller's method. */
static void normal_pair(uint64_t key, uint64_t counter, float pair[2])
{
    uint64_t bits = random_at(key, counter);
    float radius = sqrtf(-2 * logf((float)((int32_t)(bits >> 40) + 1) * 0x1p-24f));
    float angle = (float)(int32_t)(bits & 0xffffff) * (float)(2 * M_PI * 0x1p-24);
    pair[0] = radius * cosf(angle);
    pair[1] = radius * sinf(angle);
}

static float noise_level(struct wan_objective objective, uint64_t key)
{
    float normal[2];
    normal_pair(key, DRAW_LEVEL, normal);
    double level = objective.timesteps == TIMESTEPS_UNIFORM ? random_unit(key, DRAW_LEVEL)
                                                            : 1 / (1 + exp(-(double)normal[0]));
    return (float)(objective.shift * level / (1 + (objective.shift - 1) * level));
}

struct noising {
    const struct clip *clip;
    int channels;
    enum element_type type;
    float level;
    uint64_t key;
};

/* Where element `at` of a patch lies in one channel of the latents, given its first. */
static size_t in_channel(const struct clip *clip, size_t corner, int at)
{
    return corner + (size_t)(at / WAN_PATCH) * clip->size.width + at % WAN_PATCH;
}

static size_t channel_length(const struct clip *clip)
{
    return (size_t)clip->size.frames * clip->size.height * clip->size.width;
}

/* The channel is the slowest index of an input, and the fastest of an output. */
static void fill_noisy(const struct noising *how, size_t corner, void *patch, float *targets)
{
    const struct clip *clip = how->clip;
    for (int channel = 0; channel < how->channels; channel++) {
        float noise[2];
        for (int at = 0; at < WAN_PATCH_AREA; at++) {
            size_t place = channel * channel_length(clip) + in_channel(clip, corner, at);
            if (at % 2 == 0)
                normal_pair(how->key, place / 2, noise);
            float clean = element_get(clip->latents.data, clip->latents.type, place);
            element_set(patch, how->type, channel * WAN_PATCH_AREA + at,
                        (1 - how->level) * clean + how->level * noise[at % 2]);
            targets[at * how->channels + channel] = noise[at % 2] - clean;
        }
    }
}

static void fill_condition(const struct noising *how, size_t corner, void *patch)
{
    const struct clip *clip = how->clip;
    bool in_first_frame = corner < (size_t)clip->size.height * clip->size.width;
    int column = how->channels * WAN_PATCH_AREA;
    for (int i = 0; i < WAN_MASK_CHANNELS * WAN_PATCH_AREA; i++)
        element_set(patch, how->type, column++, in_first_frame);
    for (int channel = 0; channel < how->channels; channel++) {
        for (int at = 0; at < WAN_PATCH_AREA; at++) {
            size_t place = channel * channel_length(clip) + in_channel(clip, corner, at);
            element_set(patch, how->type, column++,
                        element_get(clip->condition.data, clip->condition.type, place));
        }
    }
}

/* Rows past the stored ones are zeros. */
static void fill_rows(const struct device *device, struct matrix to, struct host_array from,
                      int rows)
{
    memset(to.data, 0, (size_t)to.rows * to.stride * element_bytes(device->type));
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < to.columns; i++)
            element_set(to.data, device->type, row * to.stride + i,
                        element_get(from.data, from.type, row * to.columns + i));
}

void wan_input_fill(const struct wan_input *input, const struct device *device,
                    const struct wan_config *config, struct wan_objective objective,
                    const struct clip *clip, uint64_t key)
{
    struct noising how = {clip, config->channels, device->type, noise_level(objective, key),
                          random_at(key, DRAW_NOISE)};
    int across = clip->size.width / WAN_PATCH;
    for (int token = 0; token < wan_tokens(clip->size); token++) {
        size_t corner = WAN_PATCH * ((size_t)(token / across) * clip->size.width + token % across);
        void *patch = matrix_rows(device, input->patches, token, 1).data;
        fill_noisy(&how, corner, patch,
                   input->targets + (size_t)token * WAN_PATCH_AREA * config->channels);
        if (config->image_dim)
            fill_condition(&how, corner, patch);
    }
    for (int i = 0; i < config->time_dim; i++)
        element_set(input->time.data, device->type, i,
                    wan_time_feature(config, 1000 * how.level, i));
    fill_rows(device, input->text, clip->text, clip->size.text_rows);
    if (config->image_dim)
        fill_rows(device, input->image, clip->image, clip->size.image_rows);
}

void wan_input_fill_row_keys(const struct wan_input *input, int rows, uint64_t key)
{
    for (int row = 0; row < rows; row++)
        input->row_keys[row] = random_at(random_at(key, DRAW_DROPOUT), row);
}
