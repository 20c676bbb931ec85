#include "hostfiles/hostlist.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/address.h"
#include "base/buffer.h"

#define DIGITS "0123456789"
#define SEPARATORS ", \t\r\n"

enum { DIGITS_LIMIT = 18 }; /* so that every number fits 64 bits */

struct range {
    uint64_t low, high;
    int width; /* of the low bound as written, which pads the rest */
};

void hostlist_split(const char *list, struct strv *terms)
{
    while (*(list += strspn(list, SEPARATORS))) {
        const char *end = list;
        for (bool inside = false; *end && (inside || !strchr(SEPARATORS, *end)); end++)
            inside = *end == '[' || (inside && *end != ']');
        strv_take(terms, xstrndup(list, (size_t)(end - list)));
        list = end;
    }
}

const char *hostlist_find_suffix(const char *term)
{
    const char *last = strrchr(term, ':');
    if (!last || last == term)
        return NULL;
    bool after_address = term[0] == '[' && strchr(term, ']') == last - 1;
    return after_address || last == strchr(term, ':') ? last : NULL;
}

bool hostlist_is_plain_name(const char *name, const char *also_allowed)
{
    for (const char *next = name; *next; next++)
        if (!(isascii(*next) && isalnum(*next)) && !strchr("_.-+", *next) &&
            !strchr(also_allowed, *next))
            return false;
    return *name && *name != '-';
}

static bool is_ipv6(const char *name)
{
    char *without_zone = xstrndup(name, strcspn(name, "%"));
    struct address address;
    bool valid = strchr(without_zone, ':') && address_parse(without_zone, &address);
    free(without_zone);
    return valid;
}

static int add_name(const char *name, struct strv *names, struct error *error)
{
    if (name[0] == '-')
        return error_set(error, "a host name cannot start with '-': ssh would read an option");
    if (strchr(name, '@'))
        return error_set(error, "name the host without its user here");
    if (!hostlist_is_plain_name(name, ":%"))
        return error_set(error, "a host name holds only ASCII letters, digits and _ . - +");
    if (strpbrk(name, ":%") && !is_ipv6(name))
        return error_set(error, "neither a host name nor an IPv6 address (a port goes in the host "
                                "file, as port=N)");
    if (strlen(name) > HOSTLIST_NAME_LIMIT_BYTES)
        return error_set(error, "a host name is at most %d bytes", HOSTLIST_NAME_LIMIT_BYTES);
    strv_add(names, name);
    return 0;
}

/* Returns the count of digits, or 0 if there is no usable number. */
static int read_number(const char **text, uint64_t *value)
{
    *text += strspn(*text, " ");
    size_t width = strspn(*text, DIGITS);
    if (width > DIGITS_LIMIT)
        return 0;
    *value = strtoull(*text, NULL, 10);
    *text += width;
    *text += strspn(*text, " ");
    return (int)width;
}

/* Moves from a '[' or ',' to the ',' or ']' after the range. */
static int read_range(const char **text, struct range *range, struct error *error)
{
    ++*text;
    bool valid = (range->width = read_number(text, &range->low)) > 0;
    range->high = range->low;
    if (valid && **text == '-') {
        ++*text;
        valid = read_number(text, &range->high) > 0;
    }
    if (!**text)
        return error_set(error, "a '[' is not closed");
    if (!valid || !strchr(",]", **text))
        return error_set(error, "brackets hold numbers and ranges, as in [1-4,7]");
    if (range->high < range->low)
        return error_set(error, "the range %" PRIu64 "-%" PRIu64 " runs backwards", range->low,
                         range->high);
    return 0;
}

static int refuse_count(struct error *error)
{
    return error_set(error, "more than the limit of %d hosts", HOSTLIST_LIMIT);
}

/* Checks the syntax and the size, so that nothing is built for a term that is far too large. */
static int check_term(const char *term, size_t already, struct error *error)
{
    uint64_t total = 1;
    size_t shortest_bytes = 0;
    for (; *term; term++) {
        if (++shortest_bytes > HOSTLIST_NAME_LIMIT_BYTES)
            return error_set(error, "a host name is at most %d bytes", HOSTLIST_NAME_LIMIT_BYTES);
        if (*term != '[')
            continue;
        uint64_t choices = 0;
        do {
            struct range range = {0};
            if (read_range(&term, &range, error) < 0)
                return -1;
            choices += range.high - range.low + 1;
            if (choices > HOSTLIST_LIMIT / total)
                return refuse_count(error);
        } while (*term != ']');
        total *= choices;
    }
    return already + total > HOSTLIST_LIMIT ? refuse_count(error) : 0;
}

/* Adds every name that is `name` followed by an expansion of `rest`. */
static int expand_rest(struct buffer *name, const char *rest, struct strv *names,
                       struct error *error)
{
    const char *next = strchrnul(rest, '[');
    buffer_add(name, rest, (size_t)(next - rest));
    if (!*next)
        return add_name(name->data, names, error);
    const char *end = strchr(next, ']');
    size_t stem_length = name->length;
    for (struct range range = {0}; next != end;) {
        if (read_range(&next, &range, error) < 0)
            return -1;
        for (uint64_t number = range.low; number <= range.high; number++) {
            buffer_truncate(name, stem_length);
            buffer_printf(name, "%0*" PRIu64, range.width, number);
            if (expand_rest(name, end + 1, names, error) < 0)
                return -1;
        }
    }
    return 0;
}

static int expand_term(const char *term, struct strv *names, struct error *error)
{
    if (strchr(term, '\033'))
        return error_set(error, "the hosts hold a terminal's colour codes: list them without");
    size_t length = strlen(term);
    bool is_bracketed_address = term[0] == '[' && strcspn(term, "]") == length - 1 &&
                                strchr(term, ':') != strrchr(term, ':');
    char *pattern = is_bracketed_address ? xstrndup(term + 1, length - 2) : xstrdup(term);
    struct buffer name = {0};
    int result = check_term(pattern, names->count, error);
    if (result == 0)
        result = expand_rest(&name, pattern, names, error);
    buffer_free(&name);
    free(pattern);
    return result < 0 ? error_prefix(error, "'%.100s'", term) : 0;
}

int hostlist_expand(const char *list, struct strv *names, struct error *error)
{
    struct strv terms = {0};
    hostlist_split(list, &terms);
    int result = terms.count ? 0 : error_set(error, "the host list is empty");
    for (size_t i = 0; i < terms.count && result == 0; i++)
        result = expand_term(terms.items[i], names, error);
    strv_free(&terms);
    return result;
}

/* Names that differ only in one number: the first `at` bytes of `stem`, digits, then `suffix`. */
struct family {
    const char *stem;
    size_t at;
    const char *suffix;
};

static struct family family_of(const char *first, const char *second)
{
    size_t at = 0;
    while (first[at] && first[at] == second[at])
        at++;
    while (at && isdigit((unsigned char)first[at - 1]))
        at--;
    return (struct family){first, at, first + at + strspn(first + at, DIGITS)};
}

static bool read_member(const struct family *family, const char *name, struct range *member)
{
    if (!name || strncmp(name, family->stem, family->at) != 0)
        return false;
    const char *digits = name + family->at;
    size_t width = strspn(digits, DIGITS);
    uint64_t number = strtoull(digits, NULL, 10);
    *member = (struct range){number, number, (int)width};
    return width && width <= DIGITS_LIMIT && strcmp(digits + width, family->suffix) == 0;
}

static bool continues(const struct range *range, const struct range *member)
{
    return member->low == range->high + 1 &&
           member->width == snprintf(NULL, 0, "%0*" PRIu64, range->width, member->low);
}

/* Writes the first name with as many followers as fit one bracket. Returns the next name. */
static char *const *fold_family(char *const *names, struct buffer *out)
{
    struct family family = family_of(names[0], names[1] ? names[1] : "");
    struct range range, member;
    if (!read_member(&family, names[0], &range) || !read_member(&family, names[1], &member)) {
        buffer_add_text(out, names[0]);
        return names + 1;
    }
    buffer_add(out, family.stem, family.at);
    for (char opening = '['; read_member(&family, *names, &range); opening = ',') {
        while (read_member(&family, *++names, &member) && continues(&range, &member))
            range.high++;
        buffer_printf(out, "%c%0*" PRIu64, opening, range.width, range.low);
        if (range.high > range.low)
            buffer_printf(out, "-%0*" PRIu64, range.width, range.high);
    }
    buffer_printf(out, "]%s", family.suffix);
    return names;
}

char *hostlist_fold(const struct strv *names)
{
    struct buffer out = {0};
    for (char *const *next = names->items; next && *next;) {
        if (next != names->items)
            buffer_add_text(&out, ",");
        next = fold_family(next, &out);
    }
    return buffer_take(&out);
}
