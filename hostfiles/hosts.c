/* Narrows a set of hosts. */
#include "hostfiles/hosts.h"

#include <stdlib.h>
#include <string.h>

#include "hostfiles/host_index.h"
#include "hostfiles/host_line.h"
#include "hostfiles/hostlist.h"

static void index_once(struct host_index *index, const char *name, size_t position)
{
    if (!host_index_find(index, name, 0, &position))
        host_index_add(index, name, 0, position);
}

int hosts_match(const struct hosts *hosts, const struct strv *names, long *matches,
                struct error *error)
{
    struct host_index wanted = {0}, known = {0};
    struct strv unknown = {0};
    size_t position;
    for (size_t i = 0; i < names->count; i++)
        index_once(&wanted, names->items[i], i);
    for (size_t i = 0; i < hosts->count; i++) {
        const char *name = hosts->items[i].name;
        index_once(&known, name, i);
        matches[i] = host_index_find(&wanted, name, 0, &position) ? (long)position : -1;
    }
    for (size_t i = 0; i < names->count; i++)
        if (!host_index_find(&known, names->items[i], 0, &position))
            strv_add(&unknown, names->items[i]);
    char *folded = hostlist_fold(&unknown);
    int result = unknown.count ? error_set(error, "not among the job's hosts: %s", folded) : 0;
    free(folded);
    strv_free(&unknown);
    host_index_free(&wanted);
    host_index_free(&known);
    return result;
}

int hosts_drop(struct hosts *hosts, const bool *dropped, struct error *error)
{
    size_t kept = 0;
    for (size_t i = 0; i < hosts->count; i++) {
        if (dropped[i])
            host_free(&hosts->items[i]);
        else
            hosts->items[kept++] = hosts->items[i];
    }
    hosts->count = kept;
    return kept ? 0 : error_set(error, "no host is left");
}

static int narrow(struct hosts *hosts, const char *list, bool keep_named, struct error *error)
{
    struct strv names = {0};
    long *matches = xcalloc(hosts->count + 1, sizeof *matches);
    bool *dropped = xcalloc(hosts->count + 1, sizeof *dropped);
    int result = hostlist_expand(list, &names, error);
    if (result == 0)
        result = hosts_match(hosts, &names, matches, error);
    for (size_t i = 0; i < hosts->count; i++)
        dropped[i] = (matches[i] >= 0) != keep_named;
    if (result == 0)
        result = hosts_drop(hosts, dropped, error);
    free(dropped);
    free(matches);
    strv_free(&names);
    return result;
}

int hosts_keep(struct hosts *hosts, const char *list, struct error *error)
{
    return narrow(hosts, list, true, error);
}

int hosts_exclude(struct hosts *hosts, const char *list, struct error *error)
{
    return narrow(hosts, list, false, error);
}

void hosts_free(struct hosts *hosts)
{
    for (size_t i = 0; i < hosts->count; i++)
        host_free(&hosts->items[i]);
    free(hosts->items);
    *hosts = (struct hosts){0};
}
