/* Runs the keeper's side of a --sync or a --pull in a child, on a channel that has no job yet. So a
 * slow disk or host holds up nothing else. */
#pragma once

#include "launcher/core/channel.h"
#include "launcher/os/children.h"
#include "launcher/sync/stream.h"

enum { TRANSFER_DATA_FD = 3 };

struct transfer_request {
    int to_agent, from_agent; /* they stay the caller's */
    enum channel_type type;   /* CHANNEL_SYNC or CHANNEL_PULL */
    const char *folder;
    int data_fd; /* the body has it as TRANSFER_DATA_FD */
    int (*body)(void *context, struct stream *stream, struct buffer *report, struct error *error);
    /* `failure` is NULL if all went well. The transfer is already freed. */
    void (*done)(void *context, const char *report, const char *failure);
    void *context;
};

struct transfer *transfer_start(struct children *children, const struct transfer_request *request,
                                struct error *error);
/* There is no further call. The child tidies up and exits once the session is ended. Accepts NULL.
 */
void transfer_abandon(struct transfer *transfer);
/* Fills an empty buffer with the whole of an open file. */
void transfer_read_back(int fd, struct buffer *out);
