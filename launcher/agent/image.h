/* Sees that Docker works on this node and has the job's image, pulling it if need be. */
#pragma once

#include "launcher/agent/prepare.h"

/* Called once, perhaps inside image_fetch. `failure` is NULL if the image is there. */
typedef void image_cb(void *context, const char *failure, bool is_rootless);

/* `env` is the Docker client's, and outlives the fetch. */
struct image *image_fetch(const struct prepared *node, const struct strv *env, image_cb *callback,
                          void *context);
/* Accepts NULL. Not from the callback. */
void image_destroy(struct image *image);
