/* Growing bytes, always followed by a NUL once anything was added. A zeroed buffer is empty.
 * Whoever fills one from outside sets the limit. */
#pragma once

#include <stdarg.h>
#include <stdint.h>

#include "base/alloc.h"

struct buffer {
    char *data;
    size_t length;
    size_t capacity;
};

/* Room for `extra` more bytes, at the returned place; buffer_grew says how many were written. */
NEVER_NULL char *buffer_reserve(struct buffer *buffer, size_t extra);
void buffer_grew(struct buffer *buffer, size_t written);

void buffer_add(struct buffer *buffer, const void *bytes, size_t length);
void buffer_add_text(struct buffer *buffer, const char *text);
void buffer_add_u8(struct buffer *buffer, uint8_t value);
/* Little-endian. */
void buffer_add_u32(struct buffer *buffer, uint32_t value);
void buffer_add_u64(struct buffer *buffer, uint64_t value);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2, 3);
void buffer_vprintf(struct buffer *buffer, const char *format, va_list args) PRINTF_LIKE(2, 0);

void buffer_drop_front(struct buffer *buffer, size_t length);
void buffer_truncate(struct buffer *buffer, size_t length);
/* The contents as a string; "" when empty. */
NEVER_NULL const char *buffer_text(const struct buffer *buffer);
/* Hands the contents to the caller, who frees them, and leaves the buffer empty. */
NEVER_NULL char *buffer_take(struct buffer *buffer);
void buffer_free(struct buffer *buffer);
