/* The end of what a program printed, kept to explain its failure. */
#pragma once

#include "base/buffer.h"

enum { TAIL_LIMIT_BYTES = 4096 };

void tail_add(struct buffer *tail, const char *bytes, size_t length);
/* The last few lines as one, with no control characters; "" if there are none. The caller frees
 * it. */
char *tail_summary(const struct buffer *tail);
