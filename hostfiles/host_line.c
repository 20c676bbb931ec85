#include "hostfiles/host_line.h"

#include <ctype.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

#include "base/address.h"
#include "base/buffer.h"
#include "base/number.h"
#include "hostfiles/hostlist.h"

#define DIGITS "0123456789"
#define LOWER_CASE "abcdefghijklmnopqrstuvwxyz"
#define NO_BREAK_SPACE "\xc2\xa0" /* comes along with text copied from a web page */
#define VARIABLE_PREFIX "env."

enum { VARIABLES_LIMIT = 256 };

enum setting { SLOTS, MAX_SLOTS, GPUS, PORT, IFACE, WORKDIR, USER, IGNORED, VARIABLE };

static const struct {
    const char *name;
    enum setting setting;
} setting_names[] = {
    {"slots", SLOTS},
    {"gpus", GPUS},
    {"port", PORT},
    {"iface", IFACE},
    {"workdir", WORKDIR},
    /* Open MPI's */
    {"count", SLOTS},
    {"cpu", SLOTS},
    {"max_slots", MAX_SLOTS},
    {"max-slots", MAX_SLOTS},
    {"username", USER},
    /* MPICH's. ddlaunch finds the network and the cores itself. */
    {"user", USER},
    {"ifhn", IGNORED},
    {"binding", IGNORED},
};

struct parser {
    const char *next;
    struct host_line *line;
    bool seen[VARIABLE];
    int max_slots;
};

size_t variable_name_length(const char *text)
{
    size_t length = 0;
    while (isascii(text[length]) && (isalnum(text[length]) || text[length] == '_'))
        length++;
    return isdigit((unsigned char)text[0]) ? 0 : length;
}

int host_check_user(const char *user, struct error *error)
{
    if (strlen(user) > HOSTLIST_NAME_LIMIT_BYTES)
        return error_set(error, "a user name is at most %d bytes", HOSTLIST_NAME_LIMIT_BYTES);
    /* Directory services give names such as ann@corp.example and CORP\ann. */
    if (!hostlist_is_plain_name(user, "@\\"))
        return error_set(error, "'%.100s' is not a user name", user);
    return 0;
}

static size_t blank_length(const char *text)
{
    if (text_starts_with(text, NO_BREAK_SPACE))
        return strlen(NO_BREAK_SPACE);
    return *text == ' ' || *text == '\t';
}

static const char *skip_blanks(const char *text)
{
    while (blank_length(text))
        text += blank_length(text);
    return text;
}

static char *read_word(struct parser *parser)
{
    const char *start = parser->next, *end = start;
    for (bool inside = false; *end && !strchr("#=", *end) && (inside || !blank_length(end)); end++)
        inside = *end == '[' || (inside && *end != ']');
    parser->next = end;
    return xstrndup(start, (size_t)(end - start));
}

/* Reads up to an unquoted blank. As in a shell, a '#' inside free text is no comment. */
static int read_value(struct parser *parser, bool is_free_text, struct buffer *value,
                      struct error *error)
{
    const char *next = parser->next;
    while (*next && !blank_length(next) && (is_free_text || *next != '#')) {
        if (!strchr("\"'", *next)) {
            buffer_add(value, next++, 1);
            continue;
        }
        const char *end = strchr(next + 1, *next);
        if (!end)
            return error_set(error, "a quote is not closed");
        buffer_add(value, next + 1, (size_t)(end - next - 1));
        next = end + 1;
    }
    parser->next = next;
    return 0;
}

static int find_setting(const char *name, enum setting *setting, struct error *error)
{
    bool is_upper_case = !strpbrk(name, LOWER_CASE);
    *setting = VARIABLE;
    for (size_t i = 0; i < COUNT_OF(setting_names); i++) {
        if (strcasecmp(name, setting_names[i].name) != 0)
            continue;
        enum setting found = setting_names[i].setting;
        if (!is_upper_case || strcasestr(name, "slots"))
            *setting = found;
        else if (found >= GPUS && found <= WORKDIR)
            return error_set(error, "write %s= for the setting, or env.%s= for a variable",
                             setting_names[i].name, name);
    }
    if (*setting == VARIABLE && !is_upper_case && !text_starts_with(name, VARIABLE_PREFIX))
        return error_set(error, "no such setting; there are slots, gpus, port, iface, workdir and "
                                "spare, and a variable is written NAME= or env.name=");
    return 0;
}

static int set_number(const char *text, int min, int max, int *field, struct error *error)
{
    int64_t number;
    if (number_parse_int(text, min, max, &number, error) < 0)
        return -1;
    *field = (int)number;
    return 0;
}

static int add_gpu(struct strv *gpus, const char *gpu, struct error *error)
{
    if (strv_contains(gpus, gpu))
        return error_set(error, "GPU %s is named twice", gpu);
    if (gpus->count == HOSTS_SLOTS_LIMIT)
        return error_set(error, "more than %d GPUs", HOSTS_SLOTS_LIMIT);
    strv_add(gpus, gpu);
    return 0;
}

/* `item` is a UUID, a number or a range. */
static int add_gpus(struct strv *gpus, char *item, struct error *error)
{
    if ((text_starts_with(item, "GPU-") || text_starts_with(item, "MIG-")) &&
        hostlist_is_plain_name(item, "/"))
        return add_gpu(gpus, item, error);
    const char *first = strsep(&item, "-");
    int low, high, result = 0;
    if (set_number(first, 0, HOSTS_SLOTS_LIMIT - 1, &low, error) < 0 ||
        set_number(item ? item : first, low, HOSTS_SLOTS_LIMIT - 1, &high, error) < 0)
        return -1;
    for (int index = low; index <= high && result == 0; index++) {
        char *text = xasprintf("%d", index);
        result = add_gpu(gpus, text, error);
        free(text);
    }
    return result;
}

static int set_gpus(char *list, struct host *host, struct error *error)
{
    struct strv gpus = {0};
    int result = 0;
    while (list && result == 0)
        result = add_gpus(&gpus, strsep(&list, ","), error);
    host->gpus = strv_join(&gpus, ",");
    strv_free(&gpus);
    return result;
}

static int set_variable(const char *name, const char *value, struct strv *env, struct error *error)
{
    if (text_starts_with(name, VARIABLE_PREFIX))
        name += strlen(VARIABLE_PREFIX);
    if (!*name || name[variable_name_length(name)])
        return error_set(error, "not a variable's name");
    if (strv_getenv(env, name))
        return error_set(error, "given twice");
    if (env->count == VARIABLES_LIMIT)
        return error_set(error, "more than %d variables on a line", VARIABLES_LIMIT);
    strv_setenv(env, name, "%s", value);
    return 0;
}

static int apply_setting(struct parser *parser, enum setting setting, char *value,
                         struct error *error)
{
    struct host *host = &parser->line->settings;
    if (parser->seen[setting] && setting != IGNORED)
        return error_set(error, "given twice");
    parser->seen[setting] = true;
    if (!*value)
        return error_set(error, "the value is missing");
    switch (setting) {
    case SLOTS:
        return set_number(value, 0, HOSTS_SLOTS_LIMIT, &host->slots, error);
    case MAX_SLOTS:
        return set_number(value, 0, HOSTS_SLOTS_LIMIT, &parser->max_slots, error);
    case GPUS:
        return set_gpus(value, host, error);
    case PORT:
        return set_number(value, 1, 65535, &host->port, error);
    case IFACE:
        host->iface = xstrdup(value);
        if (strlen(value) >= IFNAMSIZ || !hostlist_is_plain_name(value, ":"))
            return error_set(error, "'%s' is not the name of one interface", value);
        return 0;
    case WORKDIR:
        host->workdir = xstrdup(value);
        return 0;
    case USER:
        host->user = xstrdup(value);
        return host_check_user(value, error);
    default:
        return 0;
    }
}

/* The parser stands after the name, and an '=' follows. */
static int parse_setting(struct parser *parser, const char *name, struct error *error)
{
    enum setting setting;
    if (find_setting(name, &setting, error) < 0)
        return -1;
    /* Open MPI allows "slots = 4", but "A= B=1" leaves A empty. */
    bool is_free_text = setting == VARIABLE || setting == WORKDIR;
    bool is_spaced = *parser->next != '=';
    parser->next = skip_blanks(parser->next) + 1;
    if (is_spaced || !is_free_text)
        parser->next = skip_blanks(parser->next);

    struct buffer value = {0};
    buffer_add_text(&value, "");
    int result = read_value(parser, is_free_text, &value, error);
    if (result == 0 && setting == VARIABLE)
        result = set_variable(name, value.data, &parser->line->settings.env, error);
    else if (result == 0)
        result = apply_setting(parser, setting, value.data, error);
    buffer_free(&value);
    return result;
}

/* As in /etc/hosts, where the two would put twice the ranks on one machine's GPUs. */
static bool is_address_and_name(const struct strv *terms)
{
    struct address unused;
    const char *name = terms->items[1];
    return address_parse(terms->items[0], &unused) && isalpha((unsigned char)*name) &&
           !strpbrk(name, ":[@");
}

static int add_terms(struct host_line *line, const char *word, struct error *error)
{
    size_t first = line->terms.count;
    hostlist_split(word, &line->terms);
    for (size_t i = first ? first : 1; i < line->terms.count; i++) {
        const char *term = line->terms.items[i];
        if (!term[strspn(term, DIGITS)])
            return error_set(error, "%s could be a host or a count: write slots=%s", term, term);
    }
    if (first == 1 && line->terms.count == 2 && is_address_and_name(&line->terms))
        return error_set(error,
                         "%.100s could be another host, or the name of %s: keep one of "
                         "the two, or give each its own line",
                         line->terms.items[1], line->terms.items[0]);
    return 0;
}

static int parse_word(struct parser *parser, const char *word, struct error *error)
{
    struct host_line *line = parser->line;
    if (*skip_blanks(parser->next) == '=') {
        line->has_settings = true;
        if (!line->terms.count)
            return error_set(error, "a host and a blank must come before '%.100s='", word);
        return parse_setting(parser, word, error) < 0 ? error_prefix(error, "%.100s=", word) : 0;
    }
    if (line->terms.count && strcasecmp(word, "spare") == 0) {
        line->has_settings = line->settings.spare = true;
        return 0;
    }
    if (line->has_settings)
        return error_set(error, "text follows the settings: start a new line for a host, put # "
                                "before a comment, or quote a value that has blanks");
    return add_terms(line, word, error);
}

int host_line_parse(const char *text, struct host_line *line, struct error *error)
{
    struct parser parser = {.next = text, .line = line};
    while (*(parser.next = skip_blanks(parser.next)) && *parser.next != '#') {
        char *word = read_word(&parser);
        int result = parse_word(&parser, word, error);
        free(word);
        if (result < 0)
            return -1;
    }
    if (!parser.seen[SLOTS])
        line->settings.slots = parser.max_slots;
    if (parser.max_slots && line->settings.slots > parser.max_slots)
        return error_set(error, "slots is above max_slots");
    line->is_unused = parser.seen[SLOTS] && line->settings.slots == 0;
    return 0;
}

void host_free(struct host *host)
{
    free(host->name);
    free(host->user);
    free(host->gpus);
    free(host->iface);
    free(host->workdir);
    strv_free(&host->env);
}

void host_line_free(struct host_line *line)
{
    strv_free(&line->terms);
    host_free(&line->settings);
}
