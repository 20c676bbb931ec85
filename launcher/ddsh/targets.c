#include "launcher/ddsh/targets.h"

#include <regex.h>
#include <stdlib.h>
#include <string.h>

#include "hostfiles/host_index.h"
#include "hostfiles/host_line.h"
#include "hostfiles/hostlist.h"
#include "hostfiles/text_file.h"

enum { INCLUDE_DEPTH_LIMIT = 16, INCLUDES_LIMIT = 4096 };

struct file_reading {
    struct targets *targets;
    const char *path;
    bool exclude;
    int depth;
};

int transport_parse(const char *name, enum transport *transport, struct error *error)
{
    if (strcmp(name, "ssh") != 0 && strcmp(name, "exec") != 0)
        return error_set(error, "the transport '%s' is not supported: use ssh or exec", name);
    *transport = name[0] == 's' ? TRANSPORT_SSH : TRANSPORT_EXEC;
    return 0;
}

static int add_target(struct targets *targets, struct target target, struct error *error)
{
    if (targets->count == HOSTLIST_LIMIT)
        return error_set(error, "more than %d hosts", HOSTLIST_LIMIT);
    target.destination.host = arena_strdup(&targets->memory, target.destination.host);
    target.destination.user = arena_strdup(&targets->memory, target.destination.user);
    if (targets->count == targets->capacity) {
        targets->capacity = 2 * targets->capacity + 16;
        targets->items = xreallocarray(targets->items, targets->capacity, sizeof target);
    }
    targets->items[targets->count++] = target;
    return 0;
}

/* [TRANSPORT:][USER@]HOSTLIST. An IPv6 address has more colons than one. */
static int add_term(struct targets *targets, char *term, bool exclude, struct error *error)
{
    struct target target = {0};
    char *colon = strchr(term, ':');
    if ((colon && colon == strrchr(term, ':')) || text_starts_with(term, "ssh:") ||
        text_starts_with(term, "exec:"))
        if (transport_parse(strsep(&term, ":"), &target.transport, error) < 0)
            return -1;
    char *at = strrchr(term, '@');
    if (at) {
        *at = '\0';
        target.destination.user = term;
        if (host_check_user(term, error) < 0)
            return -1;
        term = at + 1;
    }
    if (exclude)
        return hostlist_expand(term, &targets->excluded, error);
    struct strv names = {0};
    int result = hostlist_expand(term, &names, error);
    for (size_t i = 0; i < names.count && result == 0; i++) {
        target.destination.host = names.items[i];
        result = add_target(targets, target, error);
    }
    strv_free(&names);
    return result;
}

static int add_terms(struct targets *targets, const char *list, bool exclude, struct error *error)
{
    struct strv terms = {0};
    hostlist_split(list, &terms);
    int result = 0;
    for (size_t i = 0; i < terms.count && result == 0; i++)
        result = add_term(targets, terms.items[i], exclude, error);
    strv_free(&terms);
    return result;
}

static int line_cb(void *context, char *line, int number, struct error *error)
{
    (void)number;
    const struct file_reading *reading = context;
    char *path = text_file_find_include(line, reading->path);
    if (!path)
        return add_terms(reading->targets, strsep(&line, "#"), reading->exclude, error);
    struct file_reading inner = {reading->targets, path, reading->exclude, reading->depth + 1};
    int result;
    if (inner.depth > INCLUDE_DEPTH_LIMIT)
        result = error_set(error, "#include goes deeper than %d files", INCLUDE_DEPTH_LIMIT);
    else if (++reading->targets->include_count > INCLUDES_LIMIT)
        result = error_set(error, "more than %d includes", INCLUDES_LIMIT);
    else
        result = text_file_read(path, line_cb, &inner, error);
    free(path);
    return result;
}

static int add_file(struct targets *targets, const char *path, bool exclude, struct error *error)
{
    path = strcmp(path, "-") == 0 ? "/dev/stdin" : path;
    return text_file_read(path, line_cb, &(struct file_reading){targets, path, exclude, 0}, error);
}

int targets_add_file(struct targets *targets, const char *path, struct error *error)
{
    return add_file(targets, path, false, error);
}

static int add_item(struct targets *targets, const char *item, bool exclude, struct error *error)
{
    if (item[0] == '-' && item[1]) {
        exclude = true;
        item++;
    }
    if (item[0] == '/') {
        size_t length = strlen(++item);
        strv_take(exclude ? &targets->dropped_patterns : &targets->kept_patterns,
                  xstrndup(item, length - text_ends_with(item, "/")));
        return 0;
    }
    targets->named |= !exclude;
    if (item[0] == '^' || strcmp(item, "-") == 0)
        return add_file(targets, item + (item[0] == '^'), exclude, error);
    return add_terms(targets, item, exclude, error);
}

/* Up to a comma that is in no brackets, nor in a pattern's braces. */
static size_t item_length(const char *text)
{
    size_t length = 0;
    for (int depth = 0; text[length] && (depth > 0 || text[length] != ','); length++)
        depth += (strchr("[{", text[length]) != NULL) - (strchr("]}", text[length]) != NULL);
    return length;
}

int targets_add(struct targets *targets, const char *argument, bool exclude, struct error *error)
{
    int result = 0;
    do {
        char *item = xstrndup(argument, item_length(argument));
        argument += strlen(item);
        result = add_item(targets, item, exclude, error);
        free(item);
    } while (result == 0 && *argument++);
    return result;
}

int targets_add_host_file(struct targets *targets, const char *path, struct error *error)
{
    targets->named = true;
    return hosts_read_file(&targets->filed, path, error);
}

/* As in ddlaunch, so that a command for one of a file's hosts does not run on all of them. */
static int keep_named_of_file(struct targets *targets, struct error *error)
{
    struct strv names = {0};
    bool says_more = false;
    for (size_t i = 0; i < targets->count; i++) {
        strv_add(&names, targets->items[i].destination.host);
        says_more |= targets->items[i].destination.user || targets->items[i].transport;
    }
    char *list = strv_join(&names, ",");
    int result = says_more ? error_set(error, "name them without a user or a transport")
                           : hosts_keep(&targets->filed, list, error);
    free(list);
    strv_free(&names);
    targets->count = 0;
    return result < 0 ? error_prefix(error, "-w chooses among the hosts of -H") : 0;
}

static int take_filed(struct targets *targets, struct error *error)
{
    int result = targets->filed.count && targets->count ? keep_named_of_file(targets, error) : 0;
    for (size_t i = 0; i < targets->filed.count && result == 0; i++) {
        const struct host *host = &targets->filed.items[i];
        result = add_target(
            targets, (struct target){.destination = {host->name, host->user, host->port}}, error);
    }
    return result;
}

static int filter_by_pattern(struct targets *targets, const char *pattern, bool keep,
                             struct error *error)
{
    regex_t regex;
    int status = regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB);
    if (status != 0) {
        char cause[128];
        regerror(status, &regex, cause, sizeof cause);
        return error_set(error, "bad pattern /%s/: %s", pattern, cause);
    }
    size_t count = 0;
    for (size_t i = 0; i < targets->count; i++)
        if ((regexec(&regex, targets->items[i].destination.host, 0, NULL, 0) == 0) == keep)
            targets->items[count++] = targets->items[i];
    targets->count = count;
    regfree(&regex);
    return 0;
}

static void drop_excluded(struct targets *targets)
{
    struct host_index excluded = {0};
    size_t count = 0, position;
    for (size_t i = 0; i < targets->excluded.count; i++)
        if (!host_index_find(&excluded, targets->excluded.items[i], 0, &position))
            host_index_add(&excluded, targets->excluded.items[i], 0, i);
    for (size_t i = 0; i < targets->count; i++)
        if (!host_index_find(&excluded, targets->items[i].destination.host, 0, &position))
            targets->items[count++] = targets->items[i];
    targets->count = count;
    host_index_free(&excluded);
}

int targets_filter(struct targets *targets, struct error *error)
{
    if (take_filed(targets, error) < 0)
        return -1;
    drop_excluded(targets);
    for (int keep = 0; keep < 2; keep++) {
        const struct strv *patterns = keep ? &targets->kept_patterns : &targets->dropped_patterns;
        for (size_t i = 0; i < patterns->count; i++)
            if (filter_by_pattern(targets, patterns->items[i], keep, error) < 0)
                return -1;
    }
    return targets->count ? 0 : error_set(error, "no remote hosts specified");
}

void targets_free(struct targets *targets)
{
    free(targets->items);
    hosts_free(&targets->filed);
    strv_free(&targets->excluded);
    strv_free(&targets->kept_patterns);
    strv_free(&targets->dropped_patterns);
    arena_free(&targets->memory);
}
