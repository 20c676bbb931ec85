#include "launcher/os/lines.h"

#include <stdlib.h>
#include <string.h>

enum { UTF8_MAX_TAIL = 3 };

void lines_init(struct lines *lines, const char *label, enum lines_mode mode)
{
    *lines = (struct lines){.label = xstrdup(label), .label_length = strlen(label), .mode = mode};
}

static void emit(const struct lines *lines, const char *text, size_t length, struct buffer *out)
{
    size_t total = lines->label_length + length + 1;
    char *next = buffer_reserve(out, total);
    next = mempcpy(next, lines->label, lines->label_length);
    next = mempcpy(next, text, length);
    *next = '\n';
    buffer_grew(out, total);
}

static void finish_line(struct lines *lines, struct buffer *out)
{
    emit(lines, buffer_text(&lines->unfinished), lines->unfinished.length, out);
    buffer_truncate(&lines->unfinished, 0);
    lines->returned = false;
}

/* `text` is longer than the limit. */
static size_t cut_between_characters(const char *text)
{
    size_t cut = LINES_LIMIT_BYTES;
    while (cut > LINES_LIMIT_BYTES - UTF8_MAX_TAIL && (text[cut] & 0xc0) == 0x80)
        cut--;
    return cut;
}

static void hold(struct lines *lines, const char *text, size_t length, struct buffer *out)
{
    struct buffer *held = &lines->unfinished;
    while (length) {
        size_t room = LINES_LIMIT_BYTES + 1 - held->length, taken = length < room ? length : room;
        buffer_add(held, text, taken);
        text += taken;
        length -= taken;
        if (held->length > LINES_LIMIT_BYTES) {
            size_t cut = cut_between_characters(held->data);
            emit(lines, held->data, cut, out);
            buffer_drop_front(held, cut);
        }
    }
}

static void hold_last_state(struct lines *lines, const char *text, const char *end,
                            struct buffer *out)
{
    while (text < end) {
        if (*text == '\r') {
            lines->returned = true;
            text++;
            continue;
        }
        if (lines->returned)
            buffer_truncate(&lines->unfinished, 0);
        lines->returned = false;
        const char *stop = memchr(text, '\r', end - text);
        stop = stop ? stop : end;
        hold(lines, text, stop - text, out);
        text = stop;
    }
}

void lines_feed(struct lines *lines, const void *bytes, size_t length, struct buffer *out)
{
    if (!length)
        return;
    const char *next = bytes, *end = next + length;
    bool overwrites =
        lines->mode == LINES_LAST_STATE && (lines->returned || memchr(bytes, '\r', length));
    while (next < end) {
        const char *newline = memchr(next, '\n', end - next), *stop = newline ? newline : end;
        if (newline && !overwrites && !lines->unfinished.length &&
            stop - next <= LINES_LIMIT_BYTES) {
            emit(lines, next, stop - next, out);
        } else {
            if (overwrites)
                hold_last_state(lines, next, stop, out);
            else
                hold(lines, next, stop - next, out);
            if (!newline)
                return;
            finish_line(lines, out);
        }
        next = newline + 1;
    }
}

void lines_flush(struct lines *lines, struct buffer *out)
{
    if (lines->unfinished.length)
        finish_line(lines, out);
}

const struct buffer *lines_unfinished(const struct lines *lines)
{
    return &lines->unfinished;
}

void lines_free(struct lines *lines)
{
    free(lines->label);
    buffer_free(&lines->unfinished);
    *lines = (struct lines){0};
}
