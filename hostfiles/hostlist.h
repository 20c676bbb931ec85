/* Host lists in pdsh's syntax: n[01-04,7],login */
#pragma once

#include "base/error.h"
#include "base/strv.h"

enum { HOSTLIST_LIMIT = 100000, HOSTLIST_NAME_LIMIT_BYTES = 255 };

/* Appends the names to `names`, in order, repeats included. Each is a host name or an address that
 * neither ssh nor a shell can take for anything else. After a failure some may have been added. */
int hostlist_expand(const char *list, struct strv *names, struct error *error);
/* The short form that expands to these names. The caller frees it. */
char *hostlist_fold(const struct strv *names);

/* Appends the pieces between the commas and blanks that are outside brackets. */
void hostlist_split(const char *list, struct strv *terms);
/* The colon of "n[1-2]:4" or "[::1]:4". NULL if there is none, as in a bare IPv6 address. */
const char *hostlist_find_suffix(const char *term);
/* Whether a host or user name is free of what ssh or a shell would interpret. */
bool hostlist_is_plain_name(const char *name, const char *also_allowed);
