#include "launcher/core/template.h"

#include <ctype.h>
#include <string.h>

#include "base/buffer.h"
#include "base/strv.h"

/* The length of a use of `name` at the start of `text`, or 0. */
static size_t match(const char *text, const char *name)
{
    bool has_braces = text[0] == '$' && text[1] == '{';
    if (text[0] != '$' || !text_starts_with(text + 1 + has_braces, name))
        return 0;
    size_t length = 1 + has_braces + strlen(name);
    if (has_braces)
        return text[length] == '}' ? length + 1 : 0;
    return isalnum((unsigned char)text[length]) || text[length] == '_' ? 0 : length;
}

char *template_expand(const char *template, const struct template_value *values, size_t count)
{
    struct buffer out = {0};
    for (size_t used; *template; template += used) {
        used = 0;
        for (size_t i = 0; i < count && !used; i++)
            if ((used = match(template, values[i].name)))
                buffer_add_text(&out, values[i].text);
        if (!used)
            buffer_add(&out, template, used = 1);
    }
    return buffer_take(&out);
}
