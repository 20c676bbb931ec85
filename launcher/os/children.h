/* Reaps every child of this process on an event loop, and tells whoever watches its pid. There is
 * one in a process. Only an unreaped child is ever signalled, so a reused pid is never hit. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <sys/types.h>

typedef void children_exit_cb(void *context, pid_t pid, int wait_status);

struct children *children_create(struct event_base *base);
void children_destroy(struct children *children);
struct event_base *children_base(const struct children *children);

/* Call it before returning to the event loop. */
void children_watch(struct children *children, pid_t pid, children_exit_cb *callback,
                    void *context);
/* The child is still reaped, with nobody told. */
void children_forget(struct children *children, pid_t pid);
bool children_is_watched(const struct children *children, pid_t pid);
/* Hears of children that nobody watches: the orphans that a subreaper inherits. */
void children_on_orphan(struct children *children, children_exit_cb *callback, void *context);
/* Reaps now, without waiting for the loop to deliver SIGCHLD. */
void children_reap(struct children *children);
