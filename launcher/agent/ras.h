/* Asks NCCL's RAS service on this node how many collectives each of its processes has launched. */
#pragma once

#include <event2/event.h>

#include "rendezvous/control.h"

struct ras_process {
    int pid;
    int64_t collectives;
    bool is_ahead; /* of some rank in one of its communicators, and so waiting for it */
};

/* Gets this node's processes; none if there was no answer. The query is freed when it returns. */
typedef void ras_cb(void *context, const struct ras_process *processes, int count);

/* Appends a struct ras_process for each of this node's in the service's answer. */
void ras_parse(const char *text, const struct node_info *node, struct buffer *found);

/* The callback runs from the event loop. NULL if nothing listens on this loopback port. */
struct ras_query *ras_ask(struct event_base *base, int port, const struct node_info *node,
                          ras_cb *callback, void *context);
/* Accepts NULL. */
void ras_cancel(struct ras_query *query);
