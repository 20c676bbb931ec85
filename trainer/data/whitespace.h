/* Whitespace as Python's str.strip knows it, since that is what chat templates trim. */
#pragma once

#include <stddef.h>

#define ASCII_SPACES " \t\n\v\f\r"

/* Narrows a stretch of UTF-8. */
void whitespace_trim(const char **text, size_t *length);
