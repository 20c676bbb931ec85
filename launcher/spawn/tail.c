#include "launcher/spawn/tail.h"

#include <string.h>

#include "base/strv.h"

enum { SUMMARY_LINES = 5 };

void tail_add(struct buffer *tail, const char *bytes, size_t length)
{
    size_t skipped = length > TAIL_LIMIT_BYTES ? length - TAIL_LIMIT_BYTES : 0;
    buffer_add(tail, bytes + skipped, length - skipped);
    text_blank_controls(tail->data, tail->length, "\n");
    if (tail->length > TAIL_LIMIT_BYTES)
        buffer_drop_front(tail, tail->length - TAIL_LIMIT_BYTES);
}

char *tail_summary(const struct buffer *tail)
{
    struct strv lines = {0}, words = {0};
    strv_split(&lines, buffer_text(tail), "\n");
    for (size_t i = lines.count > SUMMARY_LINES ? lines.count - SUMMARY_LINES : 0; i < lines.count;
         i++)
        strv_split(&words, lines.items[i], " ");
    char *summary = strv_join(&words, " ");
    strv_free(&lines);
    strv_free(&words);
    return summary;
}
