/* ddlaunch's own words. What several nodes say at about the same time is said once, under their
 * folded names. */
#pragma once

#include "launcher/keeper/viewers.h"

/* Texts, each with the hosts that said it. A zeroed set is empty. */
struct folded {
    struct folded_entry *entries;
    size_t count;
};

void folded_add(struct folded *folded, const char *host, const char *text);
/* A line for each text, and the set is emptied. The caller frees the result. */
char *folded_take(struct folded *folded);

struct notices *notices_create(struct event_base *base, struct viewers *viewers,
                               struct record *record);
void notices_destroy(struct notices *notices);

void notices_say(struct notices *notices, const char *format, ...) PRINTF_LIKE(2, 3);
void notices_say_of(struct notices *notices, const char *host, const char *text);
/* Says what is waiting to be folded. */
void notices_flush(struct notices *notices);
