/* With --image the node's agent runs a second one in a container, and stands between that one and
 * ddlaunch. The outer one keeps the channel, with all that outlasts a lost ssh connection. The
 * inner one has the ranks, and kills them when its input ends, so the container dies with us. */
#pragma once

#include "launcher/agent/prepare.h"

/* Once, when the container is gone: the FAILED or ENDED message that is the node's last word.
 * Or the STOP that was sent, if Docker did not start the container in time to hear it. */
typedef void container_cb(void *context, const struct channel_message *outcome);

struct container *container_start(const struct prepared *node, container_cb *callback,
                                  void *context);
/* Accepts NULL. */
void container_destroy(struct container *container);

/* From `docker run` to its end, while the calls below take the place of the agent's own work.
 * Accepts NULL. */
bool container_is_up(const struct container *container);
void container_send(struct container *container, const struct channel_message *message);
void container_signal(struct container *container, int number);
void container_session_changed(struct container *container);
