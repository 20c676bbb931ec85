/* A failure, in words for the user. A call that fails fills one in and returns -1 or NULL. */
#pragma once

#include "base/alloc.h"

struct error {
    char text[2048];
};

void error_write(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);
void error_write_errno(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);
void error_write_prefix(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

static inline int error_result(void)
{
    return -1;
}

/* Macros, so that compilers and analysers see the -1 in `return error_set(...)`. All keep errno. */
#define error_set(...) (error_write(__VA_ARGS__), error_result())
/* Adds ": " and errno's text. */
#define error_errno(...) (error_write_errno(__VA_ARGS__), error_result())
/* Puts the context and ": " before the text that is there. */
#define error_prefix(...) (error_write_prefix(__VA_ARGS__), error_result())
