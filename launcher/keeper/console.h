/* Turns the ranks' output into whole, labelled lines.
 *
 * Text that has no line end yet, such as a progress bar or a prompt, becomes the live line at the
 * foot of a terminal. Where there is no terminal, a bar's state is printed now and then. */
#pragma once

#include "launcher/keeper/launch.h"
#include "launcher/keeper/viewers.h"

struct console *console_create(struct event_base *base, const struct launch *launch,
                               struct viewers *viewers);
void console_destroy(struct console *console);

/* `host` is an index into the launch's hosts. */
void console_output(struct console *console, size_t host, int world_size,
                    const struct channel_message *output);
/* The host's streams have ended without saying so. */
void console_close_host(struct console *console, size_t host);
/* The user has answered rank 0's prompt, which the terminal still shows. */
void console_forget_prompt(struct console *console);
