/* The system's ssh: how it is called, and what its messages mean. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "launcher/spawn/plan.h"

struct openssh_call {
    const struct destination *destination;
    const char *command;        /* or NULL */
    char *const *arguments;     /* the user's, which win over ours; or NULL */
    bool replace_defaults;      /* nothing is then kept from being forwarded */
    const char *log_path;       /* for ssh's own messages, apart from the command's; or NULL */
    int64_t connect_timeout_ms; /* 0: none */
};

void openssh_argv(const struct openssh_call *call, struct strv *argv);
/* False if "ssh" is a wrapper or another build, whose configuration we would not find. */
bool openssh_is_stock_or_absent(void);
/* The text says that the server hung up before the login, so no command has run. */
bool openssh_says_dropped(const char *text);
/* Whether an ssh that failed with this log and this standard error is worth another try. */
bool openssh_was_turned_away(const char *log, const char *errors);
bool openssh_timed_out_at_proxy(const char *log);
/* Why it failed, in one line. The caller frees it. */
char *openssh_explain(const struct buffer *log, const struct buffer *errors, bool logged_in);
/* Adds the lines that tell of a new or changed host key to `warnings`. */
void openssh_find_key_warnings(const char *text, struct strv *warnings);
