/* --pull. For each PATH the workstation sends PATH, and the node offers what it has there. */
#pragma once

#include "launcher/sync/stream.h"

/* Without "./", doubled slashes and a slash at the end. The caller frees it. */
char *pull_tidy_path(const char *path);

/* The node's side. `folder` is the job's working directory. */
int pull_serve(struct stream *stream, const char *folder, struct error *error);

/* The workstation's side, for one node, into the current directory. It believes nothing that the
 * node says. `taken` holds the files that earlier nodes have supplied, and gains this node's.
 * `report` gets lines for the user, even after a failure. */
int pull_receive(struct stream *stream, const struct strv *paths, struct entries *taken,
                 struct buffer *report, struct error *error);
/* Whether a file of that sorted list is the tidy `path`, or lies under it. */
bool pull_has_found(const struct entries *taken, const char *path);
