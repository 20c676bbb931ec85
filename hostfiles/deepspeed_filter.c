#include "hostfiles/deepspeed.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/number.h"
#include "hostfiles/hostlist.h"

struct filter {
    struct strv names;
    struct strv parts;       /* the text between the @ signs, which `slot_lists` points into */
    const char **slot_lists; /* for each name, such as "0,2"; NULL for the whole host */
    bool keeps_named;
};

static int parse_filter(const char *text, struct filter *filter, struct error *error)
{
    strv_split(&filter->parts, text, "@");
    filter->slot_lists = xcalloc(HOSTLIST_LIMIT, sizeof *filter->slot_lists);
    for (size_t i = 0; i < filter->parts.count; i++) {
        char *part = filter->parts.items[i];
        const char *colon = hostlist_find_suffix(part);
        if (colon)
            part[colon - part] = '\0';
        size_t first = filter->names.count;
        if (hostlist_expand(part, &filter->names, error) < 0)
            return -1;
        while (first < filter->names.count)
            filter->slot_lists[first++] = colon ? colon + 1 : NULL;
    }
    return filter->names.count ? 0 : error_set(error, "the host list is empty");
}

static int mark_slots(const char *list, int slot_count, bool *named, struct error *error)
{
    struct strv items = {0};
    strv_split(&items, list, ", ");
    int result = items.count ? 0 : error_set(error, "no slot follows the ':'");
    for (size_t i = 0; i < items.count && result == 0; i++) {
        int64_t slot;
        result = number_parse_int(items.items[i], 0, slot_count - 1, &slot, error);
        if (result == 0)
            named[slot] = true;
    }
    strv_free(&items);
    return result;
}

/* Only the host knows how many GPUs it has, so it is told which to leave out. */
static int leave_out(struct host *host, const char *list, struct error *error)
{
    bool named[HOSTS_SLOTS_LIMIT] = {0};
    if (mark_slots(list, HOSTS_SLOTS_LIMIT, named, error) < 0)
        return error_prefix(error, "slots of %s", host->name);
    struct buffer gpus = {0};
    buffer_add_text(&gpus, host->gpus ? host->gpus : "");
    for (int slot = HOSTS_SLOTS_LIMIT; slot-- > 0;)
        if (named[slot])
            buffer_printf(&gpus, "^%d", slot);
    free(host->gpus);
    host->gpus = buffer_take(&gpus);
    return 0;
}

/* Leaves the host with no slots if none is kept. */
static int choose_slots(struct host *host, const char *list, bool keeps_named, struct error *error)
{
    struct strv gpus = {0}, kept = {0};
    strv_split(&gpus, host->gpus ? host->gpus : "", ",");
    int count = host->slots;
    if (gpus.count && (!count || (size_t)count > gpus.count))
        count = (int)gpus.count;
    bool named[HOSTS_SLOTS_LIMIT] = {0};
    count = count ? count : HOSTS_SLOTS_LIMIT;
    int result = mark_slots(list, count, named, error);
    for (int slot = 0; slot < count; slot++)
        if (named[slot] == keeps_named)
            strv_take(&kept, gpus.count ? xstrdup(gpus.items[slot]) : xasprintf("%d", slot));
    free(host->gpus);
    host->gpus = strv_join(&kept, ",");
    host->slots = (int)kept.count;
    strv_free(&kept);
    strv_free(&gpus);
    return result < 0 ? error_prefix(error, "slots of %s", host->name) : 0;
}

/* A name that matched nothing although it is known came earlier in the filter too. */
static int refuse_repeats(const struct filter *filter, const long *matches, size_t host_count,
                          struct error *error)
{
    bool *used = xcalloc(filter->names.count, sizeof *used);
    for (size_t i = 0; i < host_count; i++)
        if (matches[i] >= 0)
            used[matches[i]] = true;
    int result = 0;
    for (size_t i = 0; i < filter->names.count && result == 0; i++)
        if (!used[i])
            result = error_set(error, "%s is named twice", filter->names.items[i]);
    free(used);
    return result;
}

static int apply_filter(struct hosts *hosts, const struct filter *filter, struct error *error)
{
    long *matches = xcalloc(hosts->count + 1, sizeof *matches);
    bool *dropped = xcalloc(hosts->count + 1, sizeof *dropped);
    int result = hosts_match(hosts, &filter->names, matches, error);
    if (result == 0)
        result = refuse_repeats(filter, matches, hosts->count, error);
    for (size_t i = 0; i < hosts->count && result == 0; i++) {
        const char *list = matches[i] >= 0 ? filter->slot_lists[matches[i]] : NULL;
        struct host *host = &hosts->items[i];
        bool is_uncounted =
            !filter->keeps_named && !host->slots && (!host->gpus || *host->gpus == '^');
        if (list)
            result = is_uncounted ? leave_out(host, list, error)
                                  : choose_slots(host, list, filter->keeps_named, error);
        dropped[i] =
            list ? !host->slots && !is_uncounted : (matches[i] >= 0) != filter->keeps_named;
    }
    if (result == 0)
        result = hosts_drop(hosts, dropped, error);
    free(dropped);
    free(matches);
    return result;
}

static int narrow(struct hosts *hosts, const char *text, bool keeps_named, struct error *error)
{
    struct filter filter = {.keeps_named = keeps_named};
    int result = parse_filter(text, &filter, error);
    if (result == 0)
        result = apply_filter(hosts, &filter, error);
    strv_free(&filter.names);
    strv_free(&filter.parts);
    free(filter.slot_lists);
    return result;
}

int deepspeed_include(struct hosts *hosts, const char *filter, struct error *error)
{
    return narrow(hosts, filter, true, error);
}

int deepspeed_exclude(struct hosts *hosts, const char *filter, struct error *error)
{
    return narrow(hosts, filter, false, error);
}
