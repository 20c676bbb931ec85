#include "launcher/core/history.h"

#include <stdlib.h>
#include <string.h>

enum {
    QUICK_FAILURE_MS = 2000,
    FREE_QUICK_FAILURES = 2,
    FIRST_BACKOFF_MS = 500,
    LONGEST_BACKOFF_MS = 30000,
};

void history_add_failure(struct history *history, const struct suspect *cause, int64_t lasted_ms)
{
    bool has_last = history->last_headline != NULL;
    history->same_cause = has_last && strcmp(history->last_headline, cause->headline) == 0
                              ? history->same_cause + 1
                              : 1;
    history->same_node = has_last && history->last_node == cause->node ? history->same_node + 1 : 1;
    history->quick_failures = lasted_ms < QUICK_FAILURE_MS ? history->quick_failures + 1 : 0;
    history->last_node = cause->node;
    free(history->last_headline);
    history->last_headline = xstrdup(cause->headline);
}

int64_t history_backoff_ms(const struct history *history)
{
    int64_t delay_ms = 0;
    for (int i = FREE_QUICK_FAILURES; i < history->quick_failures && delay_ms < LONGEST_BACKOFF_MS;
         i++)
        delay_ms = delay_ms ? 2 * delay_ms : FIRST_BACKOFF_MS;
    return delay_ms < LONGEST_BACKOFF_MS ? delay_ms : LONGEST_BACKOFF_MS;
}

void history_free(struct history *history)
{
    free(history->last_headline);
}
