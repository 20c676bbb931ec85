/* The end of a rank's output, and what it says about how the rank ended. Zeroed, it is empty. */
#pragma once

#include "rendezvous/control.h"

struct last_words {
    struct buffer bytes;
    size_t older_bytes, newer_bytes; /* written in the last two periods */
    int64_t period_ms;               /* when the newer one began */
    int64_t written_ms;
    int64_t failure_ms; /* when the latest run of tracebacks began; 0 if there was none */
};

void last_words_add(struct last_words *tail, const void *bytes, size_t length);
/* Fills in the last words and the evidence. `stopped_ms` is when we signalled the rank, or 0. */
void last_words_testify(const struct last_words *out, const struct last_words *err,
                        int64_t stopped_ms, struct rank_exit *exit, struct arena *arena);
void last_words_free(struct last_words *tail);
