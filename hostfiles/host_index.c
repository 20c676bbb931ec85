#include "hostfiles/host_index.h"

#include <ctype.h>
#include <uthash.h>

struct host_index_entry {
    size_t position;
    UT_hash_handle hh;
};

static char *make_key(const char *name, int port)
{
    char *key = xasprintf("%s %d", name, port);
    for (char *next = key; *next; next++)
        *next = (char)tolower((unsigned char)*next);
    return key;
}

bool host_index_find(const struct host_index *index, const char *name, int port, size_t *position)
{
    char *key = make_key(name, port);
    struct host_index_entry *entry;
    HASH_FIND_STR(index->entries, key, entry);
    free(key);
    if (entry)
        *position = entry->position;
    return entry;
}

void host_index_add(struct host_index *index, const char *name, int port, size_t position)
{
    char *key = make_key(name, port);
    const char *kept = arena_strdup(&index->memory, key);
    struct host_index_entry *entry = arena_array(&index->memory, 1, sizeof *entry);
    entry->position = position;
    HASH_ADD_KEYPTR(hh, index->entries, kept, strlen(kept), entry);
    free(key);
}

void host_index_free(struct host_index *index)
{
    HASH_CLEAR(hh, index->entries);
    arena_free(&index->memory);
}
