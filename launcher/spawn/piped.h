/* A child in a session of its own, with pipes for its streams. It dies with this process. */
#pragma once

#include "base/error.h"
#include "launcher/os/children.h"

/* The report is the child's descriptor 3, for words that must not mix with its output. */
enum piped_stream { PIPED_OUT, PIPED_ERR, PIPED_REPORT, PIPED_STREAMS };

struct piped_handlers {
    void (*data)(void *context, enum piped_stream stream, const char *bytes, size_t length);
    /* The last call, after all the data that the child wrote. */
    void (*exited)(void *context, int wait_status);
};

struct piped_options {
    bool input;     /* else it reads /dev/null */
    bool report;    /* else there is none */
    bool until_eof; /* also wait for what its descendants write */
};

struct piped *piped_create(struct children *children, struct piped_options options,
                           const struct piped_handlers *handlers, void *context,
                           struct error *error);
/* A name under which a program that closes descriptor 3 can open the report. The caller frees it.
 */
char *piped_report_path(const struct piped *piped);
/* One of these two starts the child; see process_start and process_fork. */
int piped_start(struct piped *piped, char *const *argv, char *const *env, struct error *error);
int piped_fork(struct piped *piped, int (*body)(void *context), void *context, struct error *error);

/* The non-blocking way to the child's standard input. */
int piped_input(const struct piped *piped);
/* Gives the caller the child's standard input and output, both non-blocking. */
void piped_release(struct piped *piped, int *input, int *output);
/* To its process group, if it still runs. */
void piped_signal(const struct piped *piped, int number);
/* Kills the child's process group if it still runs. Accepts NULL; a handler may call it. */
void piped_destroy(struct piped *piped);
