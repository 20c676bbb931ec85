#include "rendezvous/store_session.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <utlist.h>

#include "rendezvous/store_protocol.h"

/* Larger values are sent by reference, which costs libevent about this much. */
enum { COPY_LIMIT_BYTES = 4096 };

struct store_waiter {
    struct store_session *session;
    struct store_entry *entry; /* NULL once this key has come */
    struct store_waiter **list;
    struct store_waiter *prev, *next;
};

struct query {
    struct store_session *session;
    struct store_keys *keys;
    struct reader fields;
    struct error *error;
};

int store_session_refuse_full(const struct store_session *session, struct error *error)
{
    return error_set(error, "the store has reached its memory limit of %zu MiB",
                     session->keys->limit_bytes >> 20);
}

static int refuse_full(struct query *query)
{
    return store_session_refuse_full(query->session, query->error);
}

static int reply_u8(struct store_session *session, uint8_t value)
{
    evbuffer_add(session->replies, &value, sizeof value);
    return 0;
}

static int reply_u64(struct store_session *session, uint64_t value)
{
    value = htole64(value);
    evbuffer_add(session->replies, &value, sizeof value);
    return 0;
}

/* Answers with the length of a key or value, if there is room for the bytes that will follow. */
static int reply_length(struct query *query, size_t length, size_t copied_bytes)
{
    struct store_session *session = query->session;
    if (evbuffer_get_length(session->replies) > STORE_MESSAGE_LIMIT_BYTES)
        return error_set(query->error, "it asked for more than %d MiB in one reply",
                         STORE_MESSAGE_LIMIT_BYTES >> 20);
    size_t charge_bytes = sizeof(uint64_t) + copied_bytes;
    if (!store_keys_charge(query->keys, charge_bytes))
        return refuse_full(query);
    session->reply_charge_bytes += charge_bytes;
    return reply_u64(session, length);
}

static int reply_bytes(struct query *query, struct store_bytes bytes)
{
    if (reply_length(query, bytes.length, bytes.length) < 0)
        return -1;
    evbuffer_add(query->session->replies, bytes.data, bytes.length);
    return 0;
}

static void on_value_sent(const void *data, size_t length, void *value)
{
    (void)data, (void)length;
    store_value_release(value);
}

/* NULL is sent as an empty value. */
static int reply_value(struct query *query, struct store_value *value)
{
    if (!value)
        return reply_length(query, 0, 0);
    if (value->length <= COPY_LIMIT_BYTES)
        return reply_bytes(query, (struct store_bytes){value->data, value->length});
    if (reply_length(query, value->length, COPY_LIMIT_BYTES) < 0)
        return -1;
    value->references++;
    evbuffer_add_reference(query->session->replies, value->data, value->length, on_value_sent,
                           value);
    return 0;
}

void store_session_replies_sent(struct store_session *session)
{
    store_keys_refund(session->keys, session->reply_charge_bytes);
    session->reply_charge_bytes = 0;
}

static int begin_wait(struct query *query, size_t count)
{
    struct store_session *session = query->session;
    if (session->waiters)
        return error_set(query->error, "it began a second wait before the first was over");
    if (!store_keys_charge(query->keys, count * sizeof *session->waiters))
        return refuse_full(query);
    session->waiters = xcalloc(count, sizeof *session->waiters);
    session->waiter_count = count;
    return 0;
}

static void enlist(struct store_session *session, struct store_entry *entry,
                   struct store_waiter **list)
{
    struct store_waiter *waiter = &session->waiters[session->missing_count++];
    *waiter = (struct store_waiter){.session = session, .entry = entry, .list = list};
    DL_APPEND(*list, waiter);
}

void store_session_cancel_wait(struct store_session *session)
{
    for (size_t i = 0; i < session->waiter_count; i++) {
        struct store_waiter *waiter = &session->waiters[i];
        if (!waiter->entry)
            continue;
        DL_DELETE(*waiter->list, waiter);
        store_keys_prune(session->keys, waiter->entry);
    }
    store_keys_refund(session->keys, session->waiter_count * sizeof *session->waiters);
    free(session->waiters);
    session->waiters = NULL;
    session->waiter_count = session->missing_count = 0;
}

/* Returns whether that ended a wait. */
static bool wake_first(struct store_waiter **list)
{
    struct store_waiter *waiter = *list;
    struct store_session *session = waiter->session;
    DL_DELETE(*list, waiter);
    waiter->entry = NULL;
    if (--session->missing_count)
        return false;
    store_session_cancel_wait(session);
    reply_u8(session, STORE_WAIT_OVER);
    session->on_wake(session);
    return true;
}

static void wake_all(struct store_waiter **list)
{
    while (*list)
        wake_first(list);
}

static struct store_entry *find_next_key(struct query *query)
{
    return store_keys_find(query->keys, store_request_field(&query->fields));
}

static struct store_value *find_next_value(struct query *query)
{
    struct store_entry *entry = find_next_key(query);
    return entry ? entry->value : NULL;
}

static struct store_entry *open_next_key(struct query *query)
{
    return store_keys_open(query->keys, store_request_field(&query->fields));
}

/* Follows every attempt to give a key a value. */
static int finish_write(struct query *query, struct store_entry *entry, bool was_stored)
{
    if (was_stored) {
        wake_all(&entry->waiters);
        return 0;
    }
    if (entry)
        store_keys_prune(query->keys, entry);
    return refuse_full(query);
}

static int write_value(struct query *query, struct store_entry *entry, struct store_bytes value)
{
    return finish_write(query, entry, entry && store_keys_set(query->keys, entry, value));
}

static int do_validate(struct query *query)
{
    if (reader_u32(&query->fields) != STORE_MAGIC)
        return error_set(query->error, "it sent a wrong greeting");
    return 0;
}

static int do_ping(struct query *query)
{
    evbuffer_add(query->session->replies, query->fields.next, query->fields.left);
    return 0;
}

static int do_set(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    return write_value(query, entry, store_request_field(&query->fields));
}

static int do_get(struct query *query)
{
    return reply_value(query, find_next_value(query));
}

static int for_each_item(struct query *query, int (*handle)(struct query *query))
{
    for (uint64_t left = reader_u64(&query->fields); left; left--)
        if (handle(query) < 0)
            return -1;
    return 0;
}

static int do_multi_set(struct query *query)
{
    return for_each_item(query, do_set);
}

static int do_multi_get(struct query *query)
{
    return for_each_item(query, do_get);
}

static int do_append(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    struct store_bytes more = store_request_field(&query->fields);
    if (entry && entry->value && entry->value->length + more.length > STORE_MESSAGE_LIMIT_BYTES)
        return error_set(query->error, "it made a value grow beyond %d MiB",
                         STORE_MESSAGE_LIMIT_BYTES >> 20);
    return finish_write(query, entry, entry && store_keys_append(query->keys, entry, more));
}

static int do_compare_set(struct query *query)
{
    struct store_bytes key = store_request_field(&query->fields);
    struct store_bytes expected = store_request_field(&query->fields);
    struct store_bytes desired = store_request_field(&query->fields);
    struct store_entry *entry = store_keys_find(query->keys, key);
    struct store_value *held = entry ? entry->value : NULL;
    if (!held && expected.length)
        return reply_bytes(query, expected); /* odd, but what PyTorch's clients are told */
    if (held &&
        (held->length != expected.length || memcmp(held->data, expected.data, held->length) != 0))
        return reply_value(query, held);
    entry = store_keys_open(query->keys, key);
    return write_value(query, entry, desired) < 0 ? -1 : reply_value(query, entry->value);
}

/* Counters are decimal text. As in PyTorch, what follows the number is ignored. */
static int add_to_counter(struct query *query, struct store_entry *entry, int64_t delta,
                          int64_t *sum)
{
    *sum = delta;
    if (entry && entry->value) {
        char *end;
        errno = 0;
        int64_t held = strtoll(entry->value->data, &end, 10);
        if (end == entry->value->data)
            return error_set(query->error, "it added to a value that is not a number");
        if (errno || __builtin_add_overflow(held, delta, sum))
            return error_set(query->error, "it made a counter overflow");
    }
    char text[24];
    int length = snprintf(text, sizeof text, "%" PRId64, *sum);
    return write_value(query, entry, (struct store_bytes){text, (size_t)length});
}

static int do_add(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    int64_t sum;
    if (add_to_counter(query, entry, (int64_t)reader_u64(&query->fields), &sum) < 0)
        return -1;
    return reply_u64(query->session, (uint64_t)sum);
}

static int do_barrier(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    int64_t world_size = (int64_t)reader_u64(&query->fields), arrived;
    if (add_to_counter(query, entry, 1, &arrived) < 0)
        return -1;
    if (arrived >= world_size) {
        wake_all(&entry->at_barrier);
        return reply_u8(query->session, STORE_WAIT_OVER);
    }
    if (begin_wait(query, 1) < 0)
        return -1;
    enlist(query->session, entry, &entry->at_barrier);
    return 0;
}

static bool is_present(const struct store_entry *entry)
{
    return entry && (entry->value || entry->queue);
}

/* Takes a copy of the query, so the caller can read the keys again. */
static size_t count_missing(struct query query)
{
    size_t missing = 0;
    for (uint64_t left = reader_u64(&query.fields); left; left--)
        missing += !is_present(find_next_key(&query));
    return missing;
}

static int do_check(struct query *query)
{
    return reply_u8(query->session, count_missing(*query) ? STORE_SOME_MISSING : STORE_ALL_PRESENT);
}

static int wait_for_next_key(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    if (!entry)
        return refuse_full(query);
    if (!is_present(entry))
        enlist(query->session, entry, &entry->waiters);
    return 0;
}

static int do_wait(struct query *query)
{
    size_t missing = count_missing(*query);
    if (!missing)
        return reply_u8(query->session, STORE_WAIT_OVER);
    return begin_wait(query, missing) < 0 ? -1 : for_each_item(query, wait_for_next_key);
}

static int do_cancel_wait(struct query *query)
{
    store_session_cancel_wait(query->session);
    return reply_u8(query->session, STORE_WAIT_CANCELLED);
}

static int do_delete_key(struct query *query)
{
    struct store_entry *entry = find_next_key(query);
    if (!entry || !entry->value)
        return reply_u64(query->session, 0);
    store_keys_unset(query->keys, entry);
    store_keys_prune(query->keys, entry);
    return reply_u64(query->session, 1);
}

static int do_get_num_keys(struct query *query)
{
    return reply_u64(query->session, query->keys->value_count);
}

static int do_list_keys(struct query *query)
{
    do_get_num_keys(query);
    for (struct store_entry *entry = query->keys->entries; entry; entry = entry->hh.next)
        if (entry->value &&
            reply_bytes(query, (struct store_bytes){entry->key, entry->hh.keylen}) < 0)
            return -1;
    return 0;
}

static int do_queue_push(struct query *query)
{
    struct store_entry *entry = open_next_key(query);
    if (!entry || !store_keys_push(query->keys, entry, store_request_field(&query->fields)))
        return finish_write(query, entry, false);
    /* One item is for one client: any other would find the queue empty, which is an error there. */
    while (entry->waiters && !wake_first(&entry->waiters))
        continue;
    return 0;
}

static int do_queue_pop(struct query *query)
{
    struct store_entry *entry = find_next_key(query);
    if (!entry || !entry->queue)
        return reply_u64(query->session, 0);
    reply_u64(query->session, entry->queue_length);
    if (reply_value(query, entry->queue) < 0)
        return -1;
    store_value_release(store_keys_pop(entry));
    store_keys_prune(query->keys, entry);
    return 0;
}

static int do_queue_len(struct query *query)
{
    struct store_entry *entry = find_next_key(query);
    return reply_u64(query->session, entry ? entry->queue_length : 0);
}

static int (*const handlers[STORE_QUERY_COUNT])(struct query *query) = {
    [STORE_VALIDATE] = do_validate,
    [STORE_SET] = do_set,
    [STORE_COMPARE_SET] = do_compare_set,
    [STORE_GET] = do_get,
    [STORE_ADD] = do_add,
    [STORE_CHECK] = do_check,
    [STORE_WAIT] = do_wait,
    [STORE_GET_NUM_KEYS] = do_get_num_keys,
    [STORE_DELETE_KEY] = do_delete_key,
    [STORE_APPEND] = do_append,
    [STORE_MULTI_GET] = do_multi_get,
    [STORE_MULTI_SET] = do_multi_set,
    [STORE_CANCEL_WAIT] = do_cancel_wait,
    [STORE_PING] = do_ping,
    [STORE_QUEUE_PUSH] = do_queue_push,
    [STORE_QUEUE_POP] = do_queue_pop,
    [STORE_QUEUE_LEN] = do_queue_len,
    [STORE_LIST_KEYS] = do_list_keys,
    [STORE_BARRIER] = do_barrier,
};

int store_session_execute(struct store_session *session, struct store_bytes request,
                          struct error *error)
{
    struct query query = {session, session->keys, reader_over(request.data, request.length), error};
    return handlers[reader_u8(&query.fields)](&query);
}
