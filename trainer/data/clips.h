/* A folder of clips as ddprepare writes it; docs/video.md has the format. A clip's files are mapped
 * only while it is in use, so memory does not grow with the data. */
#pragma once

#include <stdbool.h>

#include "base/strv.h"
#include "trainer/data/safetensors.h"
#include "trainer/ops/backend.h"

enum { CLIP_VIDEO, CLIP_TEXT, CLIP_IMAGE, CLIP_FILES };

/* In latents, and not pixels. */
struct clip_size {
    int frames, height, width;
    int text_rows, image_rows;
};

struct clip {
    struct clip_size size;
    struct host_array latents, condition; /* [channels, frames, height, width] */
    struct host_array text, image;        /* [rows, width] */
    struct safetensors *files[CLIP_FILES];
};

/* What the model takes. An `image_width` of 0 means no image and no condition. */
struct clip_needs {
    int channels, text_width, max_text_rows, image_width;
    int patch;      /* divides the height and the width */
    int max_side;   /* of frames, and of patches down and across */
    int max_tokens; /* patches in all */
};

struct clips {
    int64_t count;
    struct clip_size *sizes;
    struct fingerprint fingerprint;
    struct strv notes; /* for the user */
    char *folder;
    struct clip_needs needs;
    struct json_t *index;
};

/* Reads and checks every clip. Close the set even after a failure. */
int clips_open(struct clips *clips, const char *folder, struct clip_needs needs,
               const volatile int *stop, struct error *error);
void clips_close(struct clips *clips);

/* Release the clip even after a failure. */
int clips_get(const struct clips *clips, int64_t number, struct clip *clip, struct error *error);
void clip_release(struct clip *clip);
