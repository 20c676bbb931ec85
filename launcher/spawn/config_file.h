/* OpenSSH's client configuration, read once into directives. What they mean is plan.c's business.
 */
#pragma once

#include <stdbool.h>

#include "base/strv.h"

struct config_file {
    struct directive *directives;
    size_t count;
};

struct directive {
    char *keyword; /* in lower case */
    struct strv arguments;
    bool unclear;                /* ssh may read it differently, or refuse it */
    struct config_file *include; /* for Include: one for each file that it names */
    size_t include_count;
};

/* An Include of the user's file and then the system's. */
void config_file_read_defaults(struct config_file *config, const char *home);
void config_file_free(struct config_file *config);
