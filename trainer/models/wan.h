/* The Wan 2.1 transformer on a device: wan.c declares it, wan_memory.c lays out and loads it, and
 * wan_pass.c runs it, a clip at a time. Where its weights come from is the caller's business. */
#pragma once

#include "trainer/models/family.h"
#include "trainer/models/wan_input.h"
#include "trainer/models/weights.h"

/* What cross-attention looks at. Text-to-video has only the first. */
enum { WAN_TEXT, WAN_IMAGE, WAN_CONTEXTS };

/* Of a layer. WAN_KV + context makes that context's keys and values. */
enum {
    WAN_QKV,
    WAN_OUT,
    WAN_QUERY,
    WAN_KV,
    WAN_CROSS_OUT = WAN_KV + WAN_CONTEXTS,
    WAN_UP,
    WAN_DOWN,
    WAN_LINEARS
};
/* Outside the layers, and never adapted. */
enum {
    WAN_PATCHES,
    WAN_TIME_UP,
    WAN_TIME_DOWN,
    WAN_TIME_SPREAD,
    WAN_TEXT_UP,
    WAN_TEXT_DOWN,
    WAN_IMAGE_UP,
    WAN_IMAGE_DOWN,
    WAN_HEAD,
    WAN_OUTER_LINEARS
};

/* Of a layer. WAN_KEY_NORM + context is for that context's keys. */
enum {
    WAN_Q_NORM,
    WAN_K_NORM,
    WAN_CROSS_SCALE,
    WAN_CROSS_SHIFT,
    WAN_QUERY_NORM,
    WAN_KEY_NORM,
    WAN_VECTORS = WAN_KEY_NORM + WAN_CONTEXTS
};
/* The norms before and after the image's linears. */
enum { WAN_IN_SCALE, WAN_IN_SHIFT, WAN_OUT_SCALE, WAN_OUT_SHIFT, WAN_IMAGE_VECTORS };

/* The rows of a layer's modulation: these three for self-attention, then for the feed-forward part.
 * The head has the first two. */
enum {
    WAN_SHIFT,
    WAN_SCALE,
    WAN_GATE,
    WAN_PART_ROWS,
    WAN_LAYER_ROWS = 2 * WAN_PART_ROWS,
    WAN_HEAD_ROWS = WAN_GATE
};

enum { WAN_PROJECTIONS = 12 };

/* What may be adapted in a layer, under diffusers' name and under Wan's own. */
extern const struct wan_projection {
    int linear;
    const char *name, *original;
} wan_projections[WAN_PROJECTIONS];

struct wan_vector {
    struct host_array stored;
    int length; /* 0 if the model lacks it */
    float *values;
};

/* An attention's result. */
struct wan_attended {
    struct matrix out;
    float *statistics;
};

/* Matrices have room for the longest clip. The backward pass finds here what it does not remake. */
struct wan_layer {
    struct adapter_linear *linears[WAN_LINEARS];
    struct wan_vector vectors[WAN_VECTORS];
    struct host_array table; /* [WAN_LAYER_ROWS, dim] */
    struct matrix input, low[WAN_LINEARS];
    struct wan_attended self; /* reattended layers share theirs with the layer after them */
    struct wan_kept {
        struct matrix qkv, after_self, query, kv[WAN_CONTEXTS], after_cross, up;
        struct wan_attended cross[WAN_CONTEXTS];
    } kept; /* and so do recomputed layers with these */
};

struct wan {
    struct wan_config config;
    struct wan_objective objective;
    struct adapter adapter;
    struct device *device;
    const volatile int *stop;
    int image_rows; /* the most in any clip; set before planning */
    struct adapter_linear *outer[WAN_OUTER_LINEARS];
    struct wan_vector image_vectors[WAN_IMAGE_VECTORS];
    struct wan_layer *layers;
    struct host_array head_table; /* [WAN_HEAD_ROWS, dim] */

    struct plan plan;
    void *host_memory; /* holds the next three */
    struct wan_input staged;
    float *tables, *staged_modulation; /* the layers' rows and then the head's */
    struct clip_size turned;           /* what `turns` is for */

    void *memory; /* holds everything below, and the layers' matrices and vectors */
    struct wan_input input;
    float *modulation; /* the tables plus the time's part, with 1 added to the scales */
    int32_t *starts;   /* of the one segment: the tokens', then each context's */
    struct matrix time, time_hidden, image_hidden, contexts[WAN_CONTEXTS];
    struct matrix normed, branch, qk, keys, activated, last, predicted;
    struct matrix d_sum, d_branch, d_qkv, d_kv;
    double *loss; /* for family_collect_loss */
};

static inline int wan_contexts(const struct wan *wan)
{
    return wan->config.image_dim ? WAN_CONTEXTS : 1;
}

static inline size_t wan_modulation_length(const struct wan_config *config)
{
    return ((size_t)config->layers * WAN_LAYER_ROWS + WAN_HEAD_ROWS) * config->dim;
}

/* Set `config`, `objective`, `device` and `stop` in a zeroed struct first. Free it even after a
 * failure. */
int wan_declare(struct wan *wan, struct lora lora, struct weight_source source,
                struct error *error);
void wan_free(struct wan *wan);

size_t wan_working_bytes(const struct wan *wan, const struct plan *plan);
int wan_load(struct wan *wan, const struct plan *plan, struct error *error);

/* Queues one clip, which may be released at once. Its loss is added to the sum on the device. */
int wan_run(struct wan *wan, const struct clip *clip, struct pass pass, struct error *error);
