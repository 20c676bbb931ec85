/* What is run for one host, with %h, %u and %n filled in. */
#pragma once

#include "launcher/ddsh/options.h"
#include "launcher/spawn/remote.h"

struct command {
    bool is_local;
    struct strv argv;              /* of a local one */
    struct remote_request request; /* of any other; it points to what follows */
    char *text;
    struct strv ssh_arguments;
};

/* With `is_line`, the one word is a line for a shell, also under -R exec. */
void command_make(struct command *command, const struct options *options, size_t index,
                  char *const *words, bool is_line);
void command_free(struct command *command);
