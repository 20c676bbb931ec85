#include "launcher/ddsh/groups.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "hostfiles/hostlist.h"

#define RULE "----------------\n"

struct member {
    const char *host;
    size_t position;
};

struct group {
    struct buffer text;
    struct member *members;
    size_t count;
};

static int compare_sizes(size_t a, size_t b)
{
    return (a > b) - (a < b);
}

static int by_text(const void *left, const void *right)
{
    const struct buffer *a = &((const struct group *)left)->text;
    const struct buffer *b = &((const struct group *)right)->text;
    return a->length != b->length ? compare_sizes(a->length, b->length)
                                  : memcmp(buffer_text(a), buffer_text(b), a->length);
}

static int by_position(const void *a, const void *b)
{
    return compare_sizes(((const struct member *)a)->position,
                         ((const struct member *)b)->position);
}

static int largest_first(const void *left, const void *right)
{
    const struct group *a = *(struct group *const *)left, *b = *(struct group *const *)right;
    return a->count != b->count ? compare_sizes(b->count, a->count)
                                : by_position(a->members, b->members);
}

size_t groups_add(struct groups *groups, const char *host, size_t position, struct buffer *text)
{
    struct group **found = tfind(&(struct group){.text = *text}, &groups->tree, by_text), *group;
    size_t freed = found ? text->length : 0;
    if (found) {
        group = *found;
        buffer_free(text);
    } else {
        group = xcalloc(1, sizeof *group);
        group->text = *text;
        *text = (struct buffer){0};
        tsearch(group, &groups->tree, by_text);
        groups->items = xreallocarray(groups->items, groups->count + 1, sizeof *groups->items);
        groups->items[groups->count++] = group;
    }
    group->members = xreallocarray(group->members, group->count + 1, sizeof *group->members);
    group->members[group->count++] = (struct member){host, position};
    return freed;
}

static void add_header(const struct group *group, struct buffer *out)
{
    struct strv names = {0};
    for (size_t i = 0; i < group->count; i++)
        strv_add(&names, group->members[i].host);
    char *folded = hostlist_fold(&names);
    buffer_printf(out, RULE "%s\n" RULE, folded);
    free(folded);
    strv_free(&names);
}

/* Silent hosts are a group too, unless all were silent. */
void groups_print(struct groups *groups, void (*print)(void *context, const struct buffer *bytes),
                  void *context)
{
    if (!groups->count || (groups->count == 1 && !groups->items[0]->text.length))
        return;
    for (size_t i = 0; i < groups->count; i++)
        qsort(groups->items[i]->members, groups->items[i]->count, sizeof(struct member),
              by_position);
    qsort(groups->items, groups->count, sizeof *groups->items, largest_first);
    for (size_t i = 0; i < groups->count; i++) {
        struct buffer header = {0};
        add_header(groups->items[i], &header);
        print(context, &header);
        print(context, &groups->items[i]->text);
        buffer_free(&header);
    }
}

static void free_group(void *node)
{
    struct group *group = node;
    buffer_free(&group->text);
    free(group->members);
    free(group);
}

void groups_free(struct groups *groups)
{
    tdestroy(groups->tree, free_group);
    free(groups->items);
    *groups = (struct groups){0};
}
