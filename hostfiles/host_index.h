/* Finds a host's position by name in constant time. As in DNS, case is ignored. A zeroed index is
 * empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/arena.h"

struct host_index {
    struct host_index_entry *entries;
    struct arena memory;
};

/* One name with two ports is two machines, as behind a cloud provider's gateway. */
bool host_index_find(const struct host_index *index, const char *name, int port, size_t *position);
void host_index_add(struct host_index *index, const char *name, int port, size_t position);
void host_index_free(struct host_index *index);
