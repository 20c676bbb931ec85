/* Finds where a request ends and checks its lengths. No frame says so: only its type does. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/reader.h"

/* Progress through one request, so that one that comes in many pieces is scanned once. Starts
 * zeroed. */
struct store_scan {
    size_t length;
    size_t items_left;
};

struct store_bytes {
    const void *data;
    size_t length;
};

/* `input` starts at the request. On READER_OK, the request is `scan->length` bytes long. */
enum reader_status store_request_scan(struct store_scan *scan, struct store_bytes input,
                                      struct error *error);
/* The next key or value of a request that passed the scan. */
struct store_bytes store_request_field(struct reader *request);
