/* Fills a set of hosts from files and lists. */
#include "hostfiles/hosts.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/number.h"
#include "hostfiles/host_index.h"
#include "hostfiles/host_line.h"
#include "hostfiles/hostlist.h"
#include "hostfiles/text_file.h"

enum { INCLUDES_LIMIT = 64, SETTINGS_LIMIT_BYTES = 64 << 20, TEXT_OVERHEAD_BYTES = 32 };

struct origin {
    int line;     /* 0: an earlier file or list */
    bool is_bare; /* alone on its line, with nothing else said of it */
};

struct loader {
    struct hosts *hosts;
    struct origin *origins; /* one for each host */
    size_t capacity;
    struct host_index index;
    struct strv excluded;
    const char *path;
    int include_count;
    size_t settings_bytes; /* a line's settings are copied to each of its hosts */
};

static struct loader loader_start(struct hosts *hosts)
{
    struct loader loader = {.hosts = hosts, .capacity = hosts->count};
    loader.origins = xcalloc(hosts->count + 1, sizeof *loader.origins);
    for (size_t i = 0; i < hosts->count; i++)
        host_index_add(&loader.index, hosts->items[i].name, hosts->items[i].port, i);
    return loader;
}

static void loader_free(struct loader *loader)
{
    free(loader->origins);
    host_index_free(&loader->index);
    strv_free(&loader->excluded);
}

static char *copy_text(struct loader *loader, const char *text)
{
    if (!text)
        return NULL;
    loader->settings_bytes += strlen(text) + TEXT_OVERHEAD_BYTES;
    return xstrdup(text);
}

static void append(struct loader *loader, const char *name, const struct host *settings,
                   struct origin origin)
{
    struct hosts *hosts = loader->hosts;
    if (hosts->count == loader->capacity) {
        loader->capacity = 2 * loader->capacity + 8;
        hosts->items = xreallocarray(hosts->items, loader->capacity, sizeof *hosts->items);
        loader->origins = xreallocarray(loader->origins, loader->capacity, sizeof origin);
    }
    host_index_add(&loader->index, name, settings->port, hosts->count);
    loader->origins[hosts->count] = origin;
    struct host *host = &hosts->items[hosts->count++];
    *host = (struct host){.name = xstrdup(name),
                          .user = copy_text(loader, settings->user),
                          .port = settings->port,
                          .slots = settings->slots,
                          .gpus = copy_text(loader, settings->gpus),
                          .iface = copy_text(loader, settings->iface),
                          .workdir = copy_text(loader, settings->workdir),
                          .spare = settings->spare};
    for (size_t i = 0; i < settings->env.count; i++)
        strv_take(&host->env, copy_text(loader, settings->env.items[i]));
}

/* Open MPI and PBS write a host's name once for each slot. Any other repeat is a mistake. */
static int repeat(struct loader *loader, size_t position, struct origin origin, struct error *error)
{
    struct host *host = &loader->hosts->items[position];
    struct origin first = loader->origins[position];
    if (!first.line)
        return error_set(error, "%s is named twice", host->name);
    if (!first.is_bare || !origin.is_bare)
        return error_set(error, "%s is already on line %d: give each host one line", host->name,
                         first.line);
    host->slots = host->slots ? host->slots + 1 : 2;
    if (host->slots > HOSTS_SLOTS_LIMIT)
        return error_set(error, "%s has more than %d slots", host->name, HOSTS_SLOTS_LIMIT);
    return 0;
}

static int add_host(struct loader *loader, const char *name, const struct host *settings,
                    struct origin origin, struct error *error)
{
    size_t position;
    if (host_index_find(&loader->index, name, settings->port, &position))
        return repeat(loader, position, origin, error);
    if (loader->hosts->count == HOSTLIST_LIMIT)
        return error_set(error, "more than the limit of %d hosts", HOSTLIST_LIMIT);
    if (loader->settings_bytes > SETTINGS_LIMIT_BYTES)
        return error_set(error, "the hosts' settings exceed %d MiB", SETTINGS_LIMIT_BYTES >> 20);
    append(loader, name, settings, origin);
    return 0;
}

/* Cuts "user@" off the term. */
static int take_user(char **term, struct host *settings, struct error *error)
{
    char *at = strrchr(*term, '@');
    if (!at)
        return 0;
    *at = '\0';
    if (settings->user && strcmp(settings->user, *term) != 0)
        return error_set(error, "two users are given, %s and %s", *term, settings->user);
    settings->user = *term;
    *term = at + 1;
    return host_check_user(settings->user, error);
}

/* Cuts MPICH's ":N" off the term. */
static int take_slots(char *term, struct host *settings, struct error *error)
{
    const char *colon = hostlist_find_suffix(term);
    int64_t slots;
    if (!colon)
        return 0;
    if (number_parse_int(colon + 1, 1, HOSTS_SLOTS_LIMIT, &slots, error) < 0)
        return error_prefix(error, "HOST:N gives a count of slots (a port is written port=N)");
    if (settings->slots)
        return error_set(error, "'%s' and slots= both give a count (a port is written port=N)",
                         term);
    settings->slots = (int)slots;
    term[colon - term] = '\0';
    return 0;
}

/* `settings` is a shallow copy, which owns nothing. */
static int add_term(struct loader *loader, char *term, struct host settings, struct origin origin,
                    struct error *error)
{
    if (take_user(&term, &settings, error) < 0 ||
        (origin.line && take_slots(term, &settings, error) < 0))
        return -1;
    struct strv names = {0};
    int result = hostlist_expand(term, &names, error);
    origin.is_bare &= names.count == 1 && !settings.user && !settings.slots;
    for (size_t i = 0; i < names.count && result == 0; i++)
        result = add_host(loader, names.items[i], &settings, origin, error);
    strv_free(&names);
    return result;
}

static int read_line(void *context, char *text, int number, struct error *error);

/* Takes over the path. */
static int include(struct loader *loader, char *path, struct error *error)
{
    const char *outer = loader->path;
    loader->path = path;
    int result = ++loader->include_count > INCLUDES_LIMIT
                     ? error_set(error, "more than %d includes", INCLUDES_LIMIT)
                     : text_file_read(path, read_line, loader, error);
    loader->path = outer;
    free(path);
    return result;
}

static int read_line(void *context, char *text, int number, struct error *error)
{
    struct loader *loader = context;
    char *included = text_file_find_include(text, loader->path);
    if (included)
        return include(loader, included, error);
    struct host_line line = {0};
    int result = host_line_parse(text, &line, error);
    struct origin origin = {number, line.terms.count == 1 && !line.has_settings};
    for (size_t i = 0; i < line.terms.count && result == 0 && !line.is_unused; i++) {
        char *term = line.terms.items[i];
        result = term[0] == '^' ? hostlist_expand(term + 1, &loader->excluded, error)
                                : add_term(loader, term, line.settings, origin, error);
    }
    host_line_free(&line);
    return result;
}

int hosts_read_file(struct hosts *hosts, const char *path, struct error *error)
{
    size_t count_before = hosts->count;
    struct loader loader = loader_start(hosts);
    loader.path = path;
    int result = text_file_read(path, read_line, &loader, error);
    if (result == 0 && hosts->count == count_before)
        result = error_set(error, "%s names no hosts", path);
    if (result == 0 && loader.excluded.count) {
        char *list = strv_join(&loader.excluded, ",");
        if (hosts_exclude(hosts, list, error) < 0)
            result = error_prefix(error, "%s: ^HOST", path);
        free(list);
    }
    loader_free(&loader);
    return result;
}

int hosts_add_list(struct hosts *hosts, const char *list, struct error *error)
{
    struct loader loader = loader_start(hosts);
    struct strv terms = {0};
    hostlist_split(list, &terms);
    int result = terms.count ? 0 : error_set(error, "the host list is empty");
    for (size_t i = 0; i < terms.count && result == 0; i++)
        result = add_term(&loader, terms.items[i], (struct host){0}, (struct origin){0}, error);
    strv_free(&terms);
    loader_free(&loader);
    return result;
}
