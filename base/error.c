#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The arguments may point into the error itself. */
static void PRINTF_LIKE(3, 0)
    compose(struct error *error, const char *cause, const char *format, va_list args)
{
    int saved_errno = errno;
    struct error result;
    size_t used = (size_t)vsnprintf(result.text, sizeof result.text, format, args);
    if (cause && used < sizeof result.text)
        snprintf(result.text + used, sizeof result.text - used, ": %s", cause);
    *error = result;
    errno = saved_errno;
}

void error_write(struct error *error, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(error, NULL, format, args);
    va_end(args);
}

void error_write_errno(struct error *error, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(error, strerror(errno), format, args);
    va_end(args);
}

void error_write_prefix(struct error *error, const char *format, ...)
{
    struct error cause = *error;
    va_list args;
    va_start(args, format);
    compose(error, cause.text, format, args);
    va_end(args);
}
