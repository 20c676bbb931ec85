/* The working directory as it was at the launch. It is a copy, so that a host that joins a week
 * later gets the same code as the others, whatever has been edited since. */
#pragma once

#include "launcher/sync/stream.h"

struct snapshot {
    struct entries files; /* sorted */
    int fd;               /* their contents in that order, in a file with no name */
};

/* Of the current directory. Blocks, and waits for its own children. */
int snapshot_take(struct snapshot *snapshot, int64_t limit_bytes, struct error *error);
void snapshot_free(struct snapshot *snapshot);

/* The command's words that name a file or folder here of which the snapshot holds nothing. */
void snapshot_find_missing(const struct snapshot *snapshot, const struct strv *command,
                           struct strv *missing);
/* The workstation's side of --sync. `report` gets the node's words. */
int snapshot_send(const struct snapshot *snapshot, struct stream *stream, struct buffer *report,
                  struct error *error);
