#include "hostfiles/text_file.h"

#include <string.h>

#include "base/file.h"
#include "base/strv.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static char *trim(char *line)
{
    /* On any line, since files get joined with cat. */
    if (text_starts_with(line, BYTE_ORDER_MARK))
        line += strlen(BYTE_ORDER_MARK);
    line += strspn(line, " \t");
    for (size_t length = strlen(line); length && strchr(" \t", line[length - 1]);)
        line[--length] = '\0';
    return line;
}

int text_file_read(const char *path, text_line_cb *callback, void *context, struct error *error)
{
    static size_t open_bytes; /* of the files that include this one */
    struct buffer text = {0};
    int result = file_read(path, TEXT_FILE_LIMIT_BYTES, &text, error);
    if ((open_bytes += text.length) > TEXT_FILE_LIMIT_BYTES && result == 0)
        result = error_set(error, "%s and the files that include it exceed %d MiB", path,
                           TEXT_FILE_LIMIT_BYTES >> 20);
    if (result == 0 && strlen(text.data) != text.length)
        result = error_set(error, "%s is UTF-16 or binary: save it as UTF-8", path);
    char *next = text.data;
    for (int number = 1; result == 0 && *next; number++) {
        char *line = next, *end = line + strcspn(line, "\r\n");
        next = end + (text_starts_with(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        if (end - line > TEXT_LINE_LIMIT_BYTES)
            result = error_set(error, "%s:%d: a line is at most %d MiB", path, number,
                               TEXT_LINE_LIMIT_BYTES >> 20);
        else if (callback(context, trim(line), number, error) < 0)
            result = error_prefix(error, "%s:%d", path, number);
    }
    open_bytes -= text.length;
    buffer_free(&text);
    return result;
}
