/* How ddlaunch gets back to an agent after losing its ssh connection. It starts a new agent, which
 * passes its standard input and output to the old one over a local socket, and stays to keep the
 * ssh session open. If the old one has finished, the new one sends what it left in a file. Both
 * work only between processes of one user. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stdio.h>

/* The receiver owns both descriptors. */
typedef void handover_cb(void *context, int in_fd, int out_fd);

/* The old agent's side. */
struct handover *handover_create(struct event_base *base, handover_cb *callback, void *context);
void handover_destroy(struct handover *handover);
const char *handover_name(const struct handover *handover);
/* Leaves a message in the file. After a failure there is no file. */
int handover_spool(struct handover *handover, const void *bytes, size_t length);

/* The new agent's side. Blocks while the connection is in use; false if there is no such agent. */
bool handover_give(const char *name, int in_fd, int out_fd);
/* The file of an agent that has finished, as wire.h's frames; NULL if there is none. */
FILE *handover_open_spool(const char *name);
void handover_remove_spool(const char *name);
