/* Text in and out of JSON, for programs that link Jansson. */
#pragma once

#include <jansson.h>
#include <stdlib.h>

#include "base/alloc.h"

/* A JSON string, with '?' for any bytes above ASCII if the text is not UTF-8. */
static inline json_t *json_text(const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = xstrdup(text);
    for (char *next = ascii; *next; next++)
        if (*next & 0x80)
            *next = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

/* These give "" and 0 for a field that is absent or of another type. */
static inline const char *json_text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline int json_int_at(const json_t *object, const char *key)
{
    return (int)json_integer_value(json_object_get(object, key));
}

static inline double json_number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}
