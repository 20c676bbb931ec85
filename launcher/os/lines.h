/* Cuts one stream of output into whole lines and puts a label before each. The result does not
 * depend on how the bytes were divided between calls. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

/* The most that a stream holds. A longer line comes out as several, cut between characters. */
enum { LINES_LIMIT_BYTES = 1 << 20 };

enum lines_mode {
    LINES_VERBATIM,   /* \r is a byte like any other */
    LINES_LAST_STATE, /* text after \r replaces the line, as in a progress bar; CRLF becomes \n */
};

struct lines {
    char *label;
    size_t label_length;
    enum lines_mode mode;
    struct buffer unfinished;
    bool returned; /* a \r follows the unfinished text */
};

/* The label is copied, and may be "". */
void lines_init(struct lines *lines, const char *label, enum lines_mode mode);
/* Appends to `out` each line that these bytes finish: label, text and \n. */
void lines_feed(struct lines *lines, const void *bytes, size_t length, struct buffer *out);
/* At the end of the stream: appends what is unfinished, if anything, as a line. */
void lines_flush(struct lines *lines, struct buffer *out);
/* The line so far, with no label: under LINES_LAST_STATE, its last non-empty piece between \r's. */
const struct buffer *lines_unfinished(const struct lines *lines);
void lines_free(struct lines *lines);
