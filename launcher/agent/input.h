/* Carries ddlaunch's standard input to rank 0, one piece at a time. */
#pragma once

#include "launcher/agent/session.h"

struct input *input_create(struct event_base *base, struct session *session);
void input_destroy(struct input *input);

/* Returns a new rank 0's end of the pipe, which the caller closes; -1 on failure. */
int input_connect(struct input *input);
/* No bytes mean the end of input. */
void input_feed(struct input *input, struct blob bytes);
