/* Host lists in pdsh's syntax: n[01-04,7],login */
#pragma once

#include "base/error.h"
#include "base/strv.h"

enum { HOSTLIST_LIMIT = 100000 };

/* Appends the names to `names`, in order. */
int hostlist_expand(const char *list, struct strv *names, struct error *error);
/* The short form that expands to these names. The caller frees it. */
char *hostlist_fold(const struct strv *names);
