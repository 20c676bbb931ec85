/* The agent's end of the channel to ddlaunch. Messages are kept until they are acknowledged, and
 * sent again when ddlaunch comes back over a new connection (see handover.h). */
#pragma once

#include "launcher/core/channel.h"

struct session_handlers {
    void (*message)(void *context, const struct channel_message *message);
    /* Room, or the reader's presence, may have changed. */
    void (*changed)(void *context);
    void (*closed)(void *context);
};

/* Takes over standard input and output, and greets. */
struct session *session_create(struct event_base *base, const struct session_handlers *handlers,
                               void *context);
void session_destroy(struct session *session);

void session_send(struct session *session, struct channel_message message);
/* Like session_send, and like session_say dropped if nobody has read for a very long time. */
void session_offer(struct session *session, struct channel_message message);
void session_say(struct session *session, enum channel_type type, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* For news that is worth nothing later: it is not kept, and is dropped if it would have to wait. */
void session_show(struct session *session, const struct channel_message *message);

bool session_has_room(const struct session *session);
/* Whether ddlaunch is there, however slowly it reads. */
bool session_has_reader(const struct session *session);
bool session_is_settled(const struct session *session);

/* Lets a later agent hand us a new connection. Returns the name for CHANNEL_ATTACH. */
const char *session_accept_handovers(struct session *session);
/* For the end of a job that nobody is watching: from now on messages go to a file, with no limit on
 * room, where a later agent finds them. If the file cannot be written, they wait in memory. */
void session_spool(struct session *session);
