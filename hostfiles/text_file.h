/* Text files line by line, whichever system saved them. */
#pragma once

#include "base/error.h"

enum { TEXT_FILE_LIMIT_BYTES = 32 << 20, TEXT_LINE_LIMIT_BYTES = 4 << 20 };

/* `line` has no line end, byte order mark or outer blanks, and may be changed. */
typedef int text_line_cb(void *context, char *line, int number, struct error *error);

/* Stops at the callback's first failure, and puts the file and the line before its words. */
int text_file_read(const char *path, text_line_cb *callback, void *context, struct error *error);

/* The file that pdsh's "#include FILE" names, or NULL for any other line, such as a comment that
 * starts with that word. A plain name lies beside `including`. The caller frees it. */
char *text_file_find_include(const char *line, const char *including);
