/* A list of owned strings, usable as an argv or an environment. A zeroed list is empty. */
#pragma once

#include <stdbool.h>

#include "base/alloc.h"

struct strv {
    char **items; /* ends with NULL; itself NULL while the list is empty */
    size_t count;
};

void strv_add(struct strv *list, const char *text);
/* Takes over a string from malloc. */
void strv_take(struct strv *list, char *text);
/* `texts` ends with NULL, or is NULL. */
void strv_add_all(struct strv *list, char *const *texts);
/* Adds the non-empty pieces between any of the separators. */
void strv_split(struct strv *list, const char *text, const char *separators);
bool strv_contains(const struct strv *list, const char *text);
void strv_sort(struct strv *list);
NEVER_NULL char *strv_join(const struct strv *list, const char *separator);
void strv_free(struct strv *list);

/* For lists of NAME=VALUE. */
const char *strv_getenv(const struct strv *env, const char *name);
void strv_putenv(struct strv *env, const char *assignment);
void strv_setenv(struct strv *env, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void strv_unsetenv(struct strv *env, const char *name);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
/* For text from another machine, which must not be able to drive the terminal: puts blanks in place
 * of the control characters, UTF-8's included, that are not in `kept`. */
void text_blank_controls(char *text, size_t length, const char *kept);
