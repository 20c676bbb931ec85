/* The job's warnings and failures as they come, and the summary at its end. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/keeper/state.h"

enum { CAUSES_SHOWN = 5, WORTH_A_SUMMARY_MS = 60000 };

void summary_note(struct keeper *keeper, const char *report)
{
    static const char MARK[] = "first cause: ";
    struct strv lines = {0};
    strv_split(&lines, report, "\n");
    for (size_t i = 0; i < lines.count; i++) {
        if (!text_starts_with(lines.items[i], MARK))
            continue;
        const char *cause = lines.items[i] + strlen(MARK);
        int attempt = keeper->succession.attempts - 1;
        record_event(keeper->record, "failure",
                     json_pack("{si so}", "attempt", attempt, "cause", json_text(cause)));
        if (keeper->failure_count++ < CAUSES_SHOWN)
            strv_take(&keeper->causes, xasprintf("attempt %d: %s", attempt + 1, cause));
    }
    strv_free(&lines);
}

void summary_warn(struct keeper *keeper, const struct channel_message *message)
{
    static const char *const kinds[WARNING_KIND_COUNT] = {"stuck", "hang", "straggler", "gpu"};
    const struct warning *warning = &message->warning;
    json_t *ranks = json_array();
    for (int i = 0; i < warning->rank_count; i++)
        json_array_append_new(ranks, json_integer(warning->ranks[i]));
    record_event(keeper->record, warning->is_over ? "recovery" : "warning",
                 json_pack("{si ss so so}", "attempt", message->number, "kind",
                           kinds[warning->kind], "ranks", ranks, "text", json_text(message->text)));
    keeper->warning_count += !warning->is_over;
    notices_say(keeper->notices, "%s%s", warning->is_over ? "" : "warning: ", message->text);
}

static void add_duration(struct buffer *text, int64_t duration_ms)
{
    long long seconds = duration_ms / 1000;
    if (seconds < 60)
        buffer_printf(text, "%.1f s", (double)duration_ms / 1000);
    else if (seconds < 3600)
        buffer_printf(text, "%lld min %lld s", seconds / 60, seconds % 60);
    else
        buffer_printf(text, "%lld h %lld min", seconds / 3600, seconds / 60 % 60);
}

void summary_finish(struct keeper *keeper)
{
    int attempts = keeper->succession.attempts, earlier = keeper->failure_count;
    int64_t lasted_ms = clock_now_ms() - keeper->started_ms;
    struct buffer text = {0};
    buffer_printf(&text, "%s after %d attempt%s and ", keeper->exit_code ? "ended" : "finished",
                  attempts, attempts == 1 ? "" : "s");
    add_duration(&text, lasted_ms);
    if (attempts > 1) {
        buffer_add_text(&text, ", of which restarts took ");
        add_duration(&text, keeper->lost_ms);
    }
    if (keeper->warning_count)
        buffer_printf(&text, "; %d warning%s (ddlaunch status %s)", keeper->warning_count,
                      keeper->warning_count == 1 ? "" : "s", keeper->launch->name);
    for (size_t i = 0; i < keeper->causes.count; i++)
        buffer_printf(&text, "\n  %s", keeper->causes.items[i]);
    if (earlier > CAUSES_SHOWN)
        buffer_printf(&text, "\n  and %d more failures", earlier - CAUSES_SHOWN);
    if (attempts > 1 || keeper->warning_count || lasted_ms >= WORTH_A_SUMMARY_MS)
        notices_say(keeper->notices, "%s", text.data);
    summary_note(keeper, keeper->verdict);
    record_event(keeper->record, "summary",
                 json_pack("{si sf sf si so}", "attempts", attempts, "seconds",
                           (double)lasted_ms / 1000, "lost_seconds", (double)keeper->lost_ms / 1000,
                           "warnings", keeper->warning_count, "ranks",
                           board_ranks(keeper->board, attempts - 1)));
    buffer_free(&text);
    strv_free(&keeper->causes);
}
