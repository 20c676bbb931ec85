/* Runs a command on an open libssh channel, and joins it to this process's standard descriptors.
 * Neither direction waits for the other, and a slow reader slows the command. */
#pragma once

#include <libssh/libssh.h>
#include <stdbool.h>

#include "base/error.h"

struct relay_result {
    bool signalled;
    int exit_code; /* or 128 + signal */
};

/* For a non-blocking session whose last call said "again": waits until it is worth repeating. False
 * if the connection is gone, which libssh's blocking calls can fail to notice. */
bool relay_wait(ssh_session session);

/* The session is non-blocking. Returns once the command has ended and all its output is written. */
int relay_run(ssh_channel channel, const char *command, struct relay_result *result,
              struct error *error);
