/* TensorBoard's event files: Event protocol buffers in TFRecord frames. */
#pragma once

#include "base/buffer.h"

struct scalar {
    const char *tag;
    double value;
};

/* A file starts with this. Times are seconds since 1970. */
void tensorboard_add_header(struct buffer *file, double time);
void tensorboard_add_scalars(struct buffer *file, double time, int64_t step,
                             const struct scalar *scalars, int count);
