#include "rendezvous/store_keys.h"

#include <assert.h>
#include <utlist.h>

enum { MALLOC_OVERHEAD_BYTES = 16 };

bool store_keys_charge(struct store_keys *keys, size_t bytes)
{
    if (bytes > keys->limit_bytes - keys->used_bytes)
        return false;
    keys->used_bytes += bytes;
    return true;
}

void store_keys_refund(struct store_keys *keys, size_t bytes)
{
    keys->used_bytes -= bytes;
}

static size_t value_bytes(size_t capacity)
{
    return sizeof(struct store_value) + capacity + 1 + MALLOC_OVERHEAD_BYTES;
}

static size_t entry_bytes(size_t key_length)
{
    return sizeof(struct store_entry) + key_length + MALLOC_OVERHEAD_BYTES;
}

static void value_add(struct store_value *value, struct store_bytes bytes)
{
    memcpy(value->data + value->length, bytes.data, bytes.length);
    value->length += bytes.length;
    value->data[value->length] = '\0';
}

static struct store_value *value_create(struct store_keys *keys, struct store_bytes bytes,
                                        size_t capacity)
{
    if (!store_keys_charge(keys, value_bytes(capacity)))
        return NULL;
    struct store_value *value = xreallocarray(NULL, sizeof *value + capacity + 1, 1);
    *value = (struct store_value){.keys = keys, .references = 1, .capacity = capacity};
    value_add(value, bytes);
    return value;
}

void store_value_release(struct store_value *value)
{
    if (--value->references)
        return;
    store_keys_refund(value->keys, value_bytes(value->capacity));
    free(value);
}

struct store_entry *store_keys_find(const struct store_keys *keys, struct store_bytes key)
{
    struct store_entry *entry;
    HASH_FIND(hh, keys->entries, key.data, key.length, entry);
    return entry;
}

struct store_entry *store_keys_open(struct store_keys *keys, struct store_bytes key)
{
    struct store_entry *entry = store_keys_find(keys, key);
    if (entry || !store_keys_charge(keys, entry_bytes(key.length)))
        return entry;
    entry = xcalloc(1, sizeof *entry + key.length);
    memcpy(entry->key, key.data, key.length);
    HASH_ADD_KEYPTR(hh, keys->entries, entry->key, key.length, entry);
    return entry;
}

void store_keys_prune(struct store_keys *keys, struct store_entry *entry)
{
    if (entry->value || entry->queue || entry->waiters || entry->at_barrier)
        return;
    store_keys_refund(keys, entry_bytes(entry->hh.keylen));
    HASH_DELETE(hh, keys->entries, entry);
    free(entry);
}

void store_keys_unset(struct store_keys *keys, struct store_entry *entry)
{
    if (!entry->value)
        return;
    store_value_release(entry->value);
    entry->value = NULL;
    keys->value_count--;
}

static bool replace_value(struct store_keys *keys, struct store_entry *entry,
                          struct store_bytes bytes, size_t capacity)
{
    struct store_value *value = value_create(keys, bytes, capacity);
    if (!value)
        return false;
    store_keys_unset(keys, entry);
    entry->value = value;
    keys->value_count++;
    return true;
}

bool store_keys_set(struct store_keys *keys, struct store_entry *entry, struct store_bytes bytes)
{
    return replace_value(keys, entry, bytes, bytes.length);
}

bool store_keys_append(struct store_keys *keys, struct store_entry *entry, struct store_bytes bytes)
{
    const struct store_value *old = entry->value;
    if (!old)
        return store_keys_set(keys, entry, bytes);
    /* Replies in flight hold only the bytes that were there, so growing in place is safe. */
    size_t length = old->length + bytes.length;
    if (length > old->capacity &&
        !replace_value(keys, entry, (struct store_bytes){old->data, old->length},
                       length + length / 2))
        return false;
    value_add(entry->value, bytes);
    return true;
}

bool store_keys_push(struct store_keys *keys, struct store_entry *entry, struct store_bytes bytes)
{
    struct store_value *value = value_create(keys, bytes, bytes.length);
    if (!value)
        return false;
    DL_APPEND(entry->queue, value);
    entry->queue_length++;
    return true;
}

struct store_value *store_keys_pop(struct store_entry *entry)
{
    struct store_value *value = entry->queue;
    DL_DELETE(entry->queue, value);
    entry->queue_length--;
    return value;
}

void store_keys_free(struct store_keys *keys)
{
    struct store_entry *entry = keys->entries;
    HASH_CLEAR(hh, keys->entries);
    for (struct store_entry *next; entry; entry = next) {
        next = entry->hh.next;
        store_keys_unset(keys, entry);
        while (entry->queue)
            store_value_release(store_keys_pop(entry));
        store_keys_refund(keys, entry_bytes(entry->hh.keylen));
        free(entry);
    }
    assert(keys->used_bytes == 0 && keys->value_count == 0);
}
