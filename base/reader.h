/* The bounded reader that outside bytes pass through. The first failure sticks and later reads
 * give zeros, so a parser may read a whole record and check once. Integers are little-endian. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum reader_status { READER_OK, READER_INCOMPLETE, READER_INVALID };

struct reader {
    const uint8_t *next;
    size_t left;
    enum reader_status status;
};

struct reader reader_over(const void *bytes, size_t length);
/* Points into the input; NULL on failure. */
const void *reader_bytes(struct reader *reader, size_t length);
uint8_t reader_u8(struct reader *reader);
uint32_t reader_u32(struct reader *reader);
uint64_t reader_u64(struct reader *reader);
/* Returns `value`, or 0 after marking the input invalid because it is above `limit`. */
size_t reader_limit(struct reader *reader, uint64_t value, size_t limit);
void reader_reject(struct reader *reader);
