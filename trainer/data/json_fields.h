/* Looking into Jansson values that may be absent or of any type. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

#define UTF8_BOM "\xef\xbb\xbf"

/* NULL for a null too: tables that are saved as JSON fill their empty cells with it. */
static inline json_t *field_get(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* "" unless the field is a string. */
static inline const char *field_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline bool field_is(const json_t *object, const char *key, const char *text)
{
    return strcmp(field_text(object, key), text) == 0;
}

/* As in Python: false for what is absent, null, false, zero or empty. */
static inline bool value_is_truthy(const json_t *value)
{
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

static inline bool field_is_set(const json_t *object, const char *key)
{
    return value_is_truthy(json_object_get(object, key));
}

/* Whether it is an integer from 0 to below `bound`. */
static inline bool value_is_index(const json_t *value, json_int_t bound)
{
    return json_is_integer(value) && json_integer_value(value) >= 0 &&
           json_integer_value(value) < bound;
}
