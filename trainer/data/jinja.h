/* As much of Jinja as it takes to see what a chat template does with ordinary conversations.
 *
 * Only the branches that run are evaluated, so a template's tool calling is never looked at.
 * Whatever could act on the wording of a message (searching it, slicing it, its length, methods)
 * is left out on purpose: a few trial conversations would prove nothing about such a template. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

/* What strftime_now gives, so that ranks and days agree. It is Llama 3.1's own default. */
#define JINJA_TODAY "26 Jul 2024"

enum { JINJA_RAISED = 1 };

/* Appends to `out` what transformers would render from the object `variables`. Returns 0, -1, or
 * JINJA_RAISED with the error filled in if the template itself turned the input down. */
int jinja_render(const char *source, json_t *variables, struct buffer *out, struct error *error);
