/* Finds the chat format that does what a model's template does.
 *
 * Templates come in endless spellings, so they are judged by their output: the default system
 * message is read off one rendering, and then both must give the same tokens on a set of trials. */
#pragma once

#include "base/arena.h"
#include "trainer/data/chat_format.h"

/* `variables` holds bos_token and its like. The format's strings go into the arena. */
int chat_template_match(const char *source, json_t *variables, struct tokenizer *tokenizer,
                        struct arena *arena, struct chat_format *format, struct error *error);
