/* torchrun's templates, in arguments and in the prefix of teed lines: $name or ${name}. */
#pragma once

#include <stddef.h>

struct template_value {
    const char *name, *text;
};

/* Any other use of $ stays as it is. The caller frees the result. */
char *template_expand(const char *template, const struct template_value *values, size_t count);
