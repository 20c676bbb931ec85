#include "hostfiles/text_file.h"

#include <string.h>

#include "base/file.h"
#include "base/strv.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t"
#define INCLUDE "#include"

static char *trim(char *line)
{
    /* On any line, since files get joined with cat. */
    if (text_starts_with(line, BYTE_ORDER_MARK))
        line += strlen(BYTE_ORDER_MARK);
    line += strspn(line, BLANKS);
    for (size_t length = strlen(line); length && strchr(BLANKS, line[length - 1]);)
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

char *text_file_find_include(const char *line, const char *including)
{
    if (!text_starts_with(line, INCLUDE " ") && !text_starts_with(line, INCLUDE "\t"))
        return NULL;
    const char *name = line + strlen(INCLUDE) + strspn(line + strlen(INCLUDE), BLANKS);
    const char *end = name + strcspn(name, BLANKS), *rest = end + strspn(end, BLANKS);
    if (*rest && *rest != '#')
        return NULL;
    const char *slash = strrchr(including, '/');
    bool is_path = name[0] == '/' || text_starts_with(name, "./") || text_starts_with(name, "../");
    return xasprintf("%.*s%.*s", slash && !is_path ? (int)(slash + 1 - including) : 0, including,
                     (int)(end - name), name);
}
