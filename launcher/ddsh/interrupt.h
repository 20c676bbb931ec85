/* Ctrl-C as pdsh takes it, and the signals that end a program. They are caught by hand, because one
 * must also break into a write to a reader that has stopped reading. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* Returns a descriptor that becomes readable after a signal; reading 8 bytes clears it. Unless
 * `batch`, a SIGINT ends the run only within a second of another. */
int interrupt_catch(bool batch, struct error *error);
void interrupt_release(void);
/* The signal that asked to end the run, or 0. */
int interrupt_signal(void);
