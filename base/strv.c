#include "base/strv.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

void strv_take(struct strv *list, char *text)
{
    /* The capacity is implied: it doubles whenever the count is a power of two. */
    if ((list->count & (list->count - 1)) == 0)
        list->items = xreallocarray(list->items, 2 * list->count + 2, sizeof *list->items);
    list->items[list->count++] = text;
    list->items[list->count] = NULL;
}

void strv_add(struct strv *list, const char *text)
{
    strv_take(list, xstrdup(text));
}

void strv_add_all(struct strv *list, char *const *texts)
{
    for (; texts && *texts; texts++)
        strv_add(list, *texts);
}

void strv_split(struct strv *list, const char *text, const char *separators)
{
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        size_t length = strcspn(text, separators);
        strv_take(list, xstrndup(text, length));
        text += length;
    }
}

bool strv_contains(const struct strv *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], text) == 0)
            return true;
    return false;
}

static int compare_texts(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void strv_sort(struct strv *list)
{
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_texts);
}

char *strv_join(const struct strv *list, const char *separator)
{
    struct buffer joined = {0};
    for (size_t i = 0; i < list->count; i++)
        buffer_printf(&joined, "%s%s", i ? separator : "", list->items[i]);
    return buffer_take(&joined);
}

void strv_free(struct strv *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct strv){0};
}

/* `name` ends at its NUL or its '='. */
static char **find_variable(const struct strv *env, const char *name)
{
    size_t length = strcspn(name, "=");
    for (size_t i = 0; i < env->count; i++)
        if (strncmp(env->items[i], name, length) == 0 && env->items[i][length] == '=')
            return &env->items[i];
    return NULL;
}

const char *strv_getenv(const struct strv *env, const char *name)
{
    char **item = find_variable(env, name);
    return item ? strchr(*item, '=') + 1 : NULL;
}

void strv_putenv(struct strv *env, const char *assignment)
{
    char *copy = xstrdup(assignment);
    char **item = find_variable(env, copy);
    if (!item) {
        strv_take(env, copy);
        return;
    }
    free(*item);
    *item = copy;
}

void strv_setenv(struct strv *env, const char *name, const char *format, ...)
{
    struct buffer assignment = {0};
    buffer_printf(&assignment, "%s=", name);
    va_list args;
    va_start(args, format);
    buffer_vprintf(&assignment, format, args);
    va_end(args);
    strv_putenv(env, assignment.data);
    buffer_free(&assignment);
}

void strv_unsetenv(struct strv *env, const char *name)
{
    char **item = find_variable(env, name);
    if (!item)
        return;
    free(*item);
    memmove(item, item + 1, (size_t)(env->items + env->count - item) * sizeof *item);
    env->count--;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

void text_blank_controls(char *text, size_t length, const char *kept)
{
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (byte == 0xc2 && i + 1 < length && (text[i + 1] & 0xe0) == 0x80)
            text[i] = text[i + 1] = ' '; /* U+0080 to U+009F */
        else if ((byte < ' ' || byte == 0x7f) && (!byte || !strchr(kept, byte)))
            text[i] = ' ';
    }
}
