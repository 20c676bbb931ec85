/* The store's contents, and the account of its memory. A call that would pass the limit fails and
 * changes nothing. */
#pragma once

#include <uthash.h>

#include "rendezvous/store_request.h"

/* Shared with the replies that are still being sent, so a broadcast holds one copy. */
struct store_value {
    struct store_keys *keys;
    size_t references, length, capacity;
    struct store_value *prev, *next; /* in a queue */
    char data[];                     /* a NUL follows */
};

/* Everything under one key. A value and a queue of the same name are unrelated. */
struct store_entry {
    UT_hash_handle hh;
    struct store_value *value; /* or NULL */
    struct store_value *queue;
    size_t queue_length;
    struct store_waiter *waiters; /* for the key to be present, oldest first */
    struct store_waiter *at_barrier;
    char key[];
};

struct store_keys {
    struct store_entry *entries;
    size_t value_count;
    size_t used_bytes, limit_bytes;
};

bool store_keys_charge(struct store_keys *keys, size_t bytes);
void store_keys_refund(struct store_keys *keys, size_t bytes);
/* Nobody may be waiting. */
void store_keys_free(struct store_keys *keys);

struct store_entry *store_keys_find(const struct store_keys *keys, struct store_bytes key);
/* Finds the entry or makes an empty one. */
struct store_entry *store_keys_open(struct store_keys *keys, struct store_bytes key);
/* Removes the entry if it holds nothing and nobody waits on it. */
void store_keys_prune(struct store_keys *keys, struct store_entry *entry);

bool store_keys_set(struct store_keys *keys, struct store_entry *entry, struct store_bytes bytes);
bool store_keys_append(struct store_keys *keys, struct store_entry *entry,
                       struct store_bytes bytes);
void store_keys_unset(struct store_keys *keys, struct store_entry *entry);
bool store_keys_push(struct store_keys *keys, struct store_entry *entry, struct store_bytes bytes);
/* The queue must not be empty. The caller releases the value. */
struct store_value *store_keys_pop(struct store_entry *entry);
void store_value_release(struct store_value *value);
