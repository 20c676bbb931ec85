#include "rendezvous/store_request.h"

#include <inttypes.h>

#include "rendezvous/store_protocol.h"

/* k: key, v: value, 4 and 8: an integer of that size. A list is a count, then that many items. */
static const struct {
    const char *fields;
    bool is_list;
} layouts[STORE_QUERY_COUNT] = {
    [STORE_VALIDATE] = {"4", false},      [STORE_SET] = {"kv", false},
    [STORE_COMPARE_SET] = {"kvv", false}, [STORE_GET] = {"k", false},
    [STORE_ADD] = {"k8", false},          [STORE_CHECK] = {"k", true},
    [STORE_WAIT] = {"k", true},           [STORE_GET_NUM_KEYS] = {"", false},
    [STORE_DELETE_KEY] = {"k", false},    [STORE_APPEND] = {"kv", false},
    [STORE_MULTI_GET] = {"k", true},      [STORE_MULTI_SET] = {"kv", true},
    [STORE_CANCEL_WAIT] = {"", false},    [STORE_PING] = {"4", false},
    [STORE_QUEUE_PUSH] = {"kv", false},   [STORE_QUEUE_POP] = {"k", false},
    [STORE_QUEUE_LEN] = {"k", false},     [STORE_LIST_KEYS] = {"", false},
    [STORE_BARRIER] = {"k8", false},
};

static size_t check_size(struct reader *reader, uint64_t size, size_t limit, const char *what,
                         struct error *error)
{
    if (size > limit)
        error_write(error, "it sent %" PRIu64 " %s, and the limit is %zu", size, what, limit);
    return reader_limit(reader, size, limit);
}

static void skip_fields(struct reader *reader, const char *fields, struct error *error)
{
    for (; *fields; fields++) {
        size_t length = (size_t)(*fields - '0');
        if (*fields == 'k')
            length = check_size(reader, reader_u64(reader), STORE_KEY_LIMIT_BYTES,
                                "bytes as one key", error);
        else if (*fields == 'v')
            length = check_size(reader, reader_u64(reader), STORE_VALUE_LIMIT_BYTES,
                                "bytes as one value", error);
        reader_bytes(reader, length);
    }
}

enum reader_status store_request_scan(struct store_scan *scan, struct store_bytes input,
                                      struct error *error)
{
    struct reader reader = reader_over(input.data, input.length);
    unsigned type = reader_u8(&reader);
    if (type >= STORE_QUERY_COUNT) {
        error_write(error, "it sent query type %u, which this version does not know", type);
        return READER_INVALID;
    }
    if (scan->length)
        reader_bytes(&reader, scan->length - 1);
    else if (layouts[type].is_list)
        scan->items_left =
            check_size(&reader, reader_u64(&reader), STORE_LIST_LIMIT, "keys at once", error);
    else
        scan->items_left = 1;

    while (reader.status == READER_OK) {
        scan->length = check_size(&reader, input.length - reader.left, STORE_MESSAGE_LIMIT_BYTES,
                                  "bytes in one request", error);
        if (!scan->items_left)
            break;
        skip_fields(&reader, layouts[type].fields, error);
        scan->items_left -= reader.status == READER_OK;
    }
    return reader.status;
}

struct store_bytes store_request_field(struct reader *request)
{
    size_t length = reader_u64(request);
    return (struct store_bytes){reader_bytes(request, length), length};
}
