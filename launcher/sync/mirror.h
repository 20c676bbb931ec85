/* The node's side of --sync. Either the folder ends up with every file of the snapshot, or the
 * launch is refused. Only a file that an earlier --sync wrote, and that nobody has changed since,
 * is ever replaced or removed. */
#pragma once

#include "launcher/sync/stream.h"

/* The folder then counts as in use until this process ends. */
int mirror_receive(struct stream *stream, const char *folder, struct error *error);
