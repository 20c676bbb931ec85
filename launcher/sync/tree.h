/* Files under a folder, reached without following any link on the way, so that no list of names can
 * lead out of it. */
#pragma once

#include <limits.h>

#include "launcher/sync/stream.h"

/* Where an entry belongs. */
struct place {
    int folder;       /* -1, with errno set, if it cannot be reached */
    const char *name; /* points into the path */
};

enum presence { PRESENCE_NONE, PRESENCE_FILE, PRESENCE_FOLDER, PRESENCE_OTHER };

/* What is at a place. PRESENCE_FILE includes links, and is the only one that fills `entry`. */
struct found {
    enum presence presence;
    struct entry entry;
    char link[PATH_MAX];
};

/* `root` is the user's own choice, and may lead through links. `path` is plain. */
struct place place_open(const char *root, const char *path, bool makes_folders);
void place_close(struct place *place);
/* `path` becomes the entry's. After PRESENCE_NONE, errno says why. */
void place_inspect(struct place place, const char *path, struct found *found);
/* Hashes the file, and also appends it to `copy_fd` unless that is -1. Returns its size, or -1 with
 * errno set: EFBIG past the limit. `stream`, if any, is kept alive. */
int64_t place_hash(struct place place, uint8_t hash[ENTRY_HASH_BYTES], int copy_fd,
                   int64_t limit_bytes, struct stream *stream);

/* A file or link that has arrived beside its place, under a name of its own. */
struct arrival {
    struct place place;
    char name[40];
};

/* Takes an entry from the stream, making folders as needed. On success it must be settled. */
int arrival_receive(struct arrival *arrival, struct stream *stream, const char *root,
                    const char *path, const struct entry *entry, struct error *error);
/* Gives it its name, in place of whatever has that. */
int arrival_accept(struct arrival *arrival, const char *path, struct error *error);
void arrival_discard(struct arrival *arrival);

/* A node's working directory, with a leading ~ replaced. The caller frees it. */
char *tree_expand_home(const char *path);
