/* Runs a program and waits for it. Unlike the agent, an examining rank may block. */
#pragma once

#include <jansson.h>

#include "launcher/os/capture.h"

/* Asked a few times a second. */
typedef bool errand_cancel_cb(void *context);

struct errand {
    char *const *argv;
    int64_t timeout_ms;
    errand_cancel_cb *is_cancelled; /* or NULL */
    void *context;
};

/* The JSON object on the program's last line of output, or else {"error": why}. NULL if cancelled.
 */
json_t *errand_run(struct children *children, const struct errand *errand);
