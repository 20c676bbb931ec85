/* DeepSpeed passes these values through the remote shell, and its users rely on $NAME expanding
 * there. No shell sees them here. A template is what would stand between double quotes: $NAME and
 * ${NAME} expand, and a backslash makes the next $, `, " or \ plain. */
#include "hostfiles/deepspeed.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "hostfiles/host_line.h"
#include "hostfiles/text_file.h"

#define BLANKS " \t"
#define SPECIAL "$`\"\\"

enum {
    VARIABLES_LIMIT = 4096,
    TEMPLATES_LIMIT_BYTES = 1 << 20,
    VALUE_LIMIT_BYTES = 128 << 10, /* the kernel's, for one variable */
    EXEC_LIMIT_BYTES = 6 << 20,    /* and for all of them, at most */
};

struct reading {
    struct strv *templates;
    size_t bytes;
};

static bool is_escape(const char *text)
{
    return text[0] == '\\' && text[1] && strchr(SPECIAL, text[1]);
}

/* The length of the $NAME or ${NAME} that `text` starts with, or 0. */
static size_t reference_length(const char *text)
{
    if (text[0] != '$')
        return 0;
    bool has_braces = text[1] == '{';
    size_t length = variable_name_length(text + 1 + has_braces);
    if (!length || (has_braces && text[2 + length] != '}'))
        return 0;
    return length + (has_braces ? 3 : 1);
}

static bool is_rest_comment(const char *text)
{
    size_t blanks = strspn(text, BLANKS);
    return !text[blanks] || (blanks && text[blanks] == '#');
}

static int make_template(const char *value, struct buffer *template, struct error *error)
{
    const char *next = value + strspn(value, BLANKS);
    char quote = *next == '"' || *next == '\'' ? *next++ : '\0';
    if (is_rest_comment(value))
        return 0;
    while (quote ? *next != quote : !is_rest_comment(next)) {
        size_t length = quote != '\'' && is_escape(next) ? 2 : 1;
        if (!*next)
            return error_set(error, "a quote is not closed");
        if (quote == '\'' && strchr(SPECIAL, *next))
            buffer_add_text(template, "\\");
        else if (*next == '`' || text_starts_with(next, "$(") ||
                 (text_starts_with(next, "${") && !reference_length(next)))
            return error_set(error, "only $NAME and ${NAME} are expanded: use --setup for shell "
                                    "code, or single quotes for plain text");
        buffer_add(template, next, length);
        next += length;
    }
    if (quote && !is_rest_comment(next + 1))
        return error_set(error, "text follows the closing quote");
    return 0;
}

static int read_line(void *context, char *line, int number, struct error *error)
{
    (void)number;
    struct reading *reading = context;
    struct strv *templates = reading->templates;
    if (!*line || *line == '#')
        return 0;
    if (strlen(line) > VALUE_LIMIT_BYTES || templates->count >= VARIABLES_LIMIT)
        return error_set(error, "the limit is %d variables of %d KiB each", VARIABLES_LIMIT,
                         VALUE_LIMIT_BYTES >> 10);
    if ((reading->bytes += strlen(line)) > TEMPLATES_LIMIT_BYTES)
        return error_set(error, "the variables exceed %d MiB", TEMPLATES_LIMIT_BYTES >> 20);
    if (text_starts_with(line, "export "))
        line += strlen("export") + strspn(line + strlen("export"), BLANKS);
    size_t name_length = variable_name_length(line);
    const char *sign = line + name_length + strspn(line + name_length, BLANKS);
    if (!name_length || *sign != '=')
        return error_set(error, "expected NAME=VALUE");
    struct buffer template = {0};
    buffer_printf(&template, "%.*s=", (int)name_length, line);
    int result = make_template(sign + 1, &template, error);
    if (result == 0)
        strv_putenv(templates, template.data);
    buffer_free(&template);
    return result;
}

static int read_if_present(const char *path, struct reading *reading, struct error *error)
{
    return access(path, F_OK) == 0 ? text_file_read(path, read_line, reading, error) : 0;
}

int deepspeed_env_read(struct strv *templates, struct error *error)
{
    const char *name = getenv("DS_ENV_FILE"), *home = getenv("HOME");
    struct reading reading = {.templates = templates};
    if (!name || !*name)
        name = ".deepspeed_env";
    if (name[0] == '/')
        return text_file_read(name, read_line, &reading, error);
    char *in_home = xasprintf("%s/%s", home ? home : ".", name);
    int result = read_if_present(in_home, &reading, error);
    free(in_home);
    return result < 0 ? -1 : read_if_present(name, &reading, error);
}

static void add_value_of(const char *reference, const struct strv *env, struct buffer *out)
{
    const char *start = reference + 1 + (reference[1] == '{');
    char *name = xstrndup(start, variable_name_length(start));
    const char *value = strv_getenv(env, name);
    buffer_add_text(out, value ? value : "");
    free(name);
}

void deepspeed_env_apply(const struct strv *templates, struct strv *env)
{
    /* Past either limit, exec refuses the variables however much longer they would get. */
    for (size_t i = 0, total = 0; i < templates->count && total <= EXEC_LIMIT_BYTES; i++) {
        struct buffer assignment = {0};
        for (const char *next = templates->items[i];
             *next && assignment.length <= VALUE_LIMIT_BYTES;) {
            if (reference_length(next)) {
                add_value_of(next, env, &assignment);
                next += reference_length(next);
            } else {
                next += is_escape(next);
                buffer_add(&assignment, next++, 1);
            }
        }
        strv_putenv(env, buffer_text(&assignment));
        total += assignment.length;
        buffer_free(&assignment);
    }
}
