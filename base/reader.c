#include "base/reader.h"

#include <endian.h>
#include <string.h>

struct reader reader_over(const void *bytes, size_t length)
{
    return (struct reader){.next = bytes ? bytes : "", .left = length};
}

const void *reader_bytes(struct reader *reader, size_t length)
{
    if (reader->status == READER_OK && length > reader->left)
        reader->status = READER_INCOMPLETE;
    if (reader->status != READER_OK)
        return NULL;
    const uint8_t *bytes = reader->next;
    reader->next += length;
    reader->left -= length;
    return bytes;
}

static uint64_t read_integer(struct reader *reader, size_t size)
{
    uint64_t value = 0;
    const void *bytes = reader_bytes(reader, size);
    if (bytes)
        memcpy(&value, bytes, size);
    return le64toh(value);
}

uint8_t reader_u8(struct reader *reader)
{
    return (uint8_t)read_integer(reader, 1);
}

uint32_t reader_u32(struct reader *reader)
{
    return (uint32_t)read_integer(reader, 4);
}

uint64_t reader_u64(struct reader *reader)
{
    return read_integer(reader, 8);
}

size_t reader_limit(struct reader *reader, uint64_t value, size_t limit)
{
    if (value <= limit)
        return (size_t)value;
    reader_reject(reader);
    return 0;
}

void reader_reject(struct reader *reader)
{
    if (reader->status == READER_OK)
        reader->status = READER_INVALID;
}
