/* PyTorch's TCPStore protocol, which docs/store.md describes. */
#pragma once

enum store_query {
    STORE_VALIDATE,
    STORE_SET,
    STORE_COMPARE_SET,
    STORE_GET,
    STORE_ADD,
    STORE_CHECK,
    STORE_WAIT,
    STORE_GET_NUM_KEYS,
    STORE_DELETE_KEY,
    STORE_APPEND,
    STORE_MULTI_GET,
    STORE_MULTI_SET,
    STORE_CANCEL_WAIT,
    STORE_PING,
    STORE_QUEUE_PUSH,
    STORE_QUEUE_POP,
    STORE_QUEUE_LEN,
    STORE_LIST_KEYS,
    STORE_BARRIER,
    STORE_QUERY_COUNT
};

enum { STORE_MAGIC = 0x3c85f7ce };
enum { STORE_ALL_PRESENT, STORE_SOME_MISSING }; /* answers to CHECK */
enum { STORE_WAIT_OVER, STORE_WAIT_CANCELLED };

enum {
    /* These three are PyTorch's own. */
    STORE_KEY_LIMIT_BYTES = 8192,
    STORE_VALUE_LIMIT_BYTES = 8 << 20,
    STORE_LIST_LIMIT = 128 << 10,
    /* A whole request or reply, and so a value that grew by APPEND. */
    STORE_MESSAGE_LIMIT_BYTES = 256 << 20,
};
