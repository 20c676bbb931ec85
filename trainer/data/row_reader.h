/* Streams the rows of a JSON Lines file or of a JSON array, through a bounded window. Rows may span
 * lines. Errors name the file and the line. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/buffer.h"
#include "base/error.h"

enum { ROW_MAX_BYTES = 32 << 20 };

/* Set the first two and zero the rest. */
struct row_reader {
    int fd;
    const char *path;

    struct buffer window;
    size_t used;    /* of the window */
    int64_t offset; /* in the file, of the first unused byte */
    int64_t lines_passed;
    bool at_end;
    enum { ROWS_START, ROWS_LINES, ROWS_ARRAY, ROWS_AFTER_ARRAY } place;
};

struct row {
    json_t *value;    /* the caller's, to json_decref */
    const char *text; /* lasts until the next call */
    size_t length;
    int64_t offset;
    int64_t line;
};

/* 1 with a row, 0 at the end, or -1. */
int row_reader_next(struct row_reader *reader, struct row *row, struct error *error);
void row_reader_free(struct row_reader *reader);

/* Parses a row's text again; NULL if that fails. */
json_t *row_parse(const char *text, size_t length);
