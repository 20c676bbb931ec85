#include "launcher/spawn/pattern.h"

#include <ctype.h>
#include <fnmatch.h>

#include "base/buffer.h"

static bool pattern_matches(const char *pattern, const char *text)
{
    struct buffer escaped = {0};
    for (; *pattern; pattern++) {
        if (*pattern == '[' || *pattern == '\\')
            buffer_add_u8(&escaped, '\\');
        buffer_add_u8(&escaped, *pattern);
    }
    bool matches = fnmatch(buffer_text(&escaped), text, 0) == 0;
    buffer_free(&escaped);
    return matches;
}

bool pattern_any_matches(const struct strv *patterns, const char *text)
{
    bool matches = false;
    for (size_t i = 0; i < patterns->count; i++) {
        bool negated = patterns->items[i][0] == '!';
        if (!pattern_matches(patterns->items[i] + negated, text))
            continue;
        if (negated)
            return false;
        matches = true;
    }
    return matches;
}

bool pattern_list_matches(const char *list, const char *text)
{
    struct strv patterns = {0};
    strv_split(&patterns, list, ",");
    bool matches = pattern_any_matches(&patterns, text);
    strv_free(&patterns);
    return matches;
}

char *pattern_lower(char *text)
{
    for (char *next = text; *next; next++)
        *next = (char)tolower((unsigned char)*next);
    return text;
}
