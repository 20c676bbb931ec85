/* The table of ranks in `ddlaunch status`, 80 columns wide. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/buffer.h"

struct table_style {
    int row_limit; /* with more ranks than this, a row stands for a node, or for several */
    bool has_unicode, has_colour;
};

/* `ranks` is the job's array of them, in order. */
void status_table(const json_t *ranks, struct table_style style, struct buffer *out);
