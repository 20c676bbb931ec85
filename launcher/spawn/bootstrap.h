/* The agent's bytes, and the shell command that runs them from a host's cache. That command prints
 * one of three lines, each after a newline, since start-up files may have left a line unfinished.
 */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "base/error.h"

#define BOOTSTRAP_CACHED "ddagent: cached"   /* the cached agent runs next */
#define BOOTSTRAP_SEND "ddagent: send "      /* with `uname -sm`; it then reads the agent */
#define BOOTSTRAP_NOWHERE "ddagent: nowhere" /* no folder can hold a program */

#define BOOTSTRAP_PLACES "/tmp, ~/.cache, /var/tmp and /dev/shm"

struct bootstrap {
    struct buffer agent;
    char hash[33];
};

int bootstrap_load(struct bootstrap *bootstrap, const char *agent_path, struct error *error);
/* Good under sh, csh and fish. With `afresh`, a cached copy is replaced. The caller frees it. */
char *bootstrap_command(const struct bootstrap *bootstrap, bool afresh);
/* Fails unless the agent can run on what `uname -sm` calls `system`. */
int bootstrap_check_system(const char *system, struct error *error);
void bootstrap_free(struct bootstrap *bootstrap);
