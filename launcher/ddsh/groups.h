/* Hosts gathered by what they printed. A zeroed set is empty. */
#pragma once

#include "base/buffer.h"

struct groups {
    void *tree; /* of the same groups, by text */
    struct group **items;
    size_t count;
};

/* Empties `text`. Returns how many bytes were freed because a group already had them. */
size_t groups_add(struct groups *groups, const char *host, size_t position, struct buffer *text);
/* In the layout of dshbak -c, with the largest group first, so that the odd hosts come last. */
void groups_print(struct groups *groups, void (*print)(void *context, const struct buffer *bytes),
                  void *context);
void groups_free(struct groups *groups);
