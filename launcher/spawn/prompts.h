/* Puts ssh's questions to the user, one at a time, without blocking the event loop. A key's
 * passphrase is asked for once and kept in memory; no other answer is ever reused. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/strv.h"
#include "launcher/os/children.h"

/* With a `terminal_fd` of -1, nothing is ever asked. The descriptor stays the caller's. */
struct prompts *prompts_create(struct children *children, int terminal_fd, struct error *error);
/* Restores the terminal. Accepts NULL. */
void prompts_destroy(struct prompts *prompts);
/* Makes an ssh with this environment ask here. It must be a watched child that leads a session. */
void prompts_route(const struct prompts *prompts, struct strv *env);
/* How long questions have been open, in all. */
int64_t prompts_open_ms(const struct prompts *prompts);
