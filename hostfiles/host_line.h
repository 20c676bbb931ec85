/* The syntax of one line of a host file. */
#pragma once

#include "hostfiles/hosts.h"

struct host_line {
    struct strv terms;    /* each [user@]HOSTLIST[:SLOTS], or ^HOSTLIST; none on an empty line */
    struct host settings; /* for all of them; it has no name */
    bool has_settings;
    bool is_unused; /* slots=0 */
};

/* `line` starts zeroed, and is freed by the caller even after a failure. */
int host_line_parse(const char *text, struct host_line *line, struct error *error);
void host_line_free(struct host_line *line);

int host_check_user(const char *user, struct error *error);
/* The length of the variable name that `text` starts with, or 0. */
size_t variable_name_length(const char *text);
void host_free(struct host *host);
