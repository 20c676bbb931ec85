/* One command on all the targets, through a sliding window. */
#pragma once

#include "launcher/ddsh/options.h"
#include "launcher/spawn/remote.h"

struct run_tools {
    struct children *children;
    struct prompts *prompts;
    struct remote_setup *remotes;
};

/* Returns the program's exit status. For `words` and `is_line`, see command_make. */
int run_everywhere(const struct options *options, const struct run_tools *tools, char *const *words,
                   bool is_line, struct error *error);
