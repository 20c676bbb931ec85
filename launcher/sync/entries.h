/* Lists of files: what one side offers the other, and the ledgers of what ddlaunch wrote. */
#pragma once

#include "base/error.h"
#include "rendezvous/codec.h"

enum { ENTRY_LIMIT = 200000, ENTRIES_LIMIT_BYTES = 64 << 20, ENTRY_HASH_BYTES = 16 };

/* Where a working directory's ledgers and locks are. It never travels. */
#define OWN_FOLDER ".ddlaunch"
#define SYNC_LEDGER "synced" /* on a node */
#define PULL_LEDGER "pulled" /* on the workstation */

struct entry {
    const char *path;
    const char *link; /* a symbolic link's target; "" for a file */
    int mode;         /* permission bits */
    int64_t size, modified_seconds;
    int modified_ns;
    uint8_t hash[ENTRY_HASH_BYTES]; /* of a file in a snapshot; else zero */
};

/* A zeroed list is empty. */
struct entries {
    struct entry *items;
    int count, capacity;
    struct arena arena;
};

/* Copies the texts too. */
void entries_add(struct entries *list, const struct entry *entry);
void entries_sort(struct entries *list);
/* In a sorted list: the index of the first entry at or after `path`. */
int entries_seek(const struct entries *list, const char *path);
const struct entry *entries_find(const struct entries *list, const char *path);
void entries_free(struct entries *list);

void entries_encode(const struct entries *list, struct buffer *out);
/* Fills an empty list, and sorts it. */
bool entries_decode(const void *bytes, size_t length, struct entries *list);

/* A ledger in OWN_FOLDER under `folder`. One that is missing or damaged is empty, so that nothing
 * counts as ours. */
void ledger_load(const char *folder, const char *name, struct entries *list);
int ledger_save(const char *folder, const char *name, const struct entries *list,
                struct error *error);
int ledger_make_folder(const char *folder, struct error *error);
/* In a sorted ledger: the entry that has this file's path and stamp, or NULL. */
const struct entry *ledger_match(const struct entries *ledger, const struct entry *file);

/* Links with one target, or files of one size and time. */
bool entry_same_stamp(const struct entry *a, const struct entry *b);
/* Relative, and with no part that is empty, ".", "..", ".git" or OWN_FOLDER. */
bool entry_path_is_plain(const char *path);

struct size_text {
    char text[32];
};

struct size_text size_format(int64_t bytes);
/* "a, b, c and 4 more". The caller frees it. */
char *paths_summarize(const struct strv *paths);
