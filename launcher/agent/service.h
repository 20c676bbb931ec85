/* The coordinator's sockets and clock, on the agent that has that role. */
#pragma once

#include "launcher/agent/session.h"

struct service *service_create(struct event_base *base, struct session *session,
                               const struct job *job, const struct dial *dial,
                               const struct secret *secret);
/* Accepts NULL. */
void service_destroy(struct service *service);

/* Takes over an agent's connection. */
void service_adopt(struct service *service, int fd, struct address peer);
void service_grant_tie(struct service *service, int request);
/* Whether some agent has joined and has not yet hung up, as each does on hearing the end. */
bool service_has_agents(const struct service *service);
