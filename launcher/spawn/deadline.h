/* A timer that stands still while the user is at a prompt. */
#pragma once

#include "launcher/spawn/prompts.h"

struct deadline *deadline_create(struct event_base *base, const struct prompts *prompts,
                                 void (*expired)(void *context), void *context);
/* Replaces any earlier setting. 0 means never. */
void deadline_set(struct deadline *deadline, int64_t duration_ms);
bool deadline_is_set(const struct deadline *deadline);
/* Accepts NULL. */
void deadline_destroy(struct deadline *deadline);
