/* What the earlier attempts mean for the next: its number, its delay, and whether there is one. */
#pragma once

#include "launcher/core/job.h"
#include "launcher/core/verdict.h"

struct history {
    int attempts;
    int restarts_used;
    int quick_failures; /* in a row */
    int same_cause;     /* failures in a row with the same headline */
    int same_node;      /* and on the same node */
    int last_node;
    char *last_headline;
};

void history_add_failure(struct history *history, const struct suspect *cause, int64_t lasted_ms);
/* How long to wait, so that a program that dies at once does not spin. */
int64_t history_backoff_ms(const struct history *history);
void history_free(struct history *history);
