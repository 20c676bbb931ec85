/* OpenSSH's patterns, as in its configuration and known_hosts: * and ? are the only wildcards. */
#pragma once

#include <stdbool.h>

#include "base/strv.h"

/* Some pattern matches, and none that starts with ! does. */
bool pattern_any_matches(const struct strv *patterns, const char *text);
/* The same for patterns between commas. */
bool pattern_list_matches(const char *list, const char *text);
/* Host names are compared in lower case. Returns `text`, changed in place. */
char *pattern_lower(char *text);
