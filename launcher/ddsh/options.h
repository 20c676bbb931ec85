/* pdsh's command line and environment. */
#pragma once

#include <stdint.h>

#include "launcher/ddsh/targets.h"

enum action { ACTION_RUN, ACTION_HELP, ACTION_VERSION, ACTION_SHOW, ACTION_SHOW_EXPANDED };

struct options {
    enum action action;
    bool as_pdsh; /* called by that name, so with its exit statuses */
    struct targets targets;
    char **command; /* empty: read commands from standard input */
    enum transport transport;
    const char *user; /* or NULL */
    const char *local_user;
    int fanout;
    int64_t connect_timeout_ms; /* 0: none */
    int64_t command_timeout_ms; /* 0: none */
    bool largest_status;
    bool fail_fast;
    bool labels;
    bool keep_domains;
    bool batch;
    bool group;
};

/* Free the options after a failure too. */
int options_parse(struct options *options, int argc, char **argv, struct error *error);
void options_print_help(void);
/* For -q and -Q. */
void options_print_settings(const struct options *options);
void options_free(struct options *options);
