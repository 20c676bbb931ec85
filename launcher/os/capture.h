/* Runs a helper program to a deadline without blocking, and collects what it prints. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "launcher/os/children.h"

enum { CAPTURE_LIMIT_BYTES = 4 << 20 }; /* of each stream; the rest is dropped */

struct capture_request {
    char *const *argv;
    char *const *env;  /* NULL: this process's */
    const char *input; /* its standard input, or NULL */
    int64_t timeout_ms;
};

struct capture_result {
    bool timed_out; /* then its process group was killed, and it was not waited for */
    int exit_code;  /* or 128 + signal */
    struct buffer out;
    struct buffer err;
};

/* Called once. The capture and the result are freed when it returns. */
typedef void capture_cb(void *context, const struct capture_result *result);

struct capture *capture_start(struct children *children, const struct capture_request *request,
                              capture_cb *callback, void *context, struct error *error);
/* Kills the program; the callback is not called. Accepts NULL. */
void capture_cancel(struct capture *capture);
