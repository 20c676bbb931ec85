#include "launcher/agent/last_words.h"

#include <string.h>

#include "base/clock.h"
#include "launcher/core/verdict.h"
#include "launcher/os/lines.h"

enum {
    KEPT_BYTES = 32768, /* NCCL's errors come with long C++ backtraces */
    RECENT_MS = 10000,  /* older output says nothing about an exit */
    SHOWN_LINES = 15,
    SHOWN_LINE_BYTES = 500,
};

void last_words_add(struct last_words *tail, const void *bytes, size_t length)
{
    int64_t now_ms = clock_now_ms();
    if (length > KEPT_BYTES) {
        bytes = (const char *)bytes + length - KEPT_BYTES;
        length = KEPT_BYTES;
    }
    if (tail->bytes.length + length > 2 * KEPT_BYTES)
        buffer_drop_front(&tail->bytes, tail->bytes.length + length - KEPT_BYTES);
    buffer_add(&tail->bytes, bytes, length);
    if (now_ms - tail->period_ms >= RECENT_MS) {
        tail->older_bytes = now_ms - tail->written_ms < RECENT_MS ? tail->newer_bytes : 0;
        tail->newer_bytes = 0;
        tail->period_ms = now_ms;
    }
    tail->newer_bytes += length;
    tail->written_ms = now_ms;
    if (now_ms - tail->failure_ms >= RECENT_MS && verdict_shows_failure(bytes, length))
        tail->failure_ms = now_ms;
}

/* The last `length` bytes as lines, with progress bars in their final state. */
static void split_lines(const struct last_words *tail, size_t length, struct buffer *text)
{
    struct lines lines;
    if (length > tail->bytes.length)
        length = tail->bytes.length;
    lines_init(&lines, "", LINES_LAST_STATE);
    lines_feed(&lines, buffer_text(&tail->bytes) + tail->bytes.length - length, length, text);
    lines_flush(&lines, text);
    lines_free(&lines);
    for (size_t i = 0; i < text->length; i++)
        if (!text->data[i])
            text->data[i] = ' ';
}

static const char *last_lines(const struct last_words *tail, struct arena *arena)
{
    struct buffer text = {0}, words = {0};
    struct strv lines = {0};
    split_lines(tail, KEPT_BYTES, &text);
    strv_split(&lines, buffer_text(&text), "\n");
    for (size_t i = lines.count > SHOWN_LINES ? lines.count - SHOWN_LINES : 0; i < lines.count; i++)
        buffer_printf(&words, "%.*s\n", SHOWN_LINE_BYTES, lines.items[i]);
    const char *result = arena_strdup(arena, buffer_text(&words));
    strv_free(&lines);
    buffer_free(&text);
    buffer_free(&words);
    return result;
}

void last_words_testify(const struct last_words *out, const struct last_words *err,
                        int64_t stopped_ms, struct rank_exit *exit, struct arena *arena)
{
    int64_t now_ms = clock_now_ms(), end_ms = stopped_ms ? stopped_ms : now_ms;
    struct buffer recent = {0};
    if (end_ms - err->written_ms < RECENT_MS)
        split_lines(err, err->older_bytes + err->newer_bytes, &recent);
    exit->lost_a_peer = verdict_blames_a_peer(buffer_text(&recent));
    buffer_free(&recent);
    exit->was_failing =
        err->failure_ms && err->failure_ms <= end_ms && end_ms - err->failure_ms < RECENT_MS;
    exit->failing_for_ms = exit->was_failing ? now_ms - err->failure_ms : 0;
    /* A warning from the start of the run is not the end of the output. */
    bool has_fresh_errors = err->bytes.length && out->written_ms - err->written_ms < RECENT_MS;
    exit->last_words = last_lines(has_fresh_errors ? err : out, arena);
}

void last_words_free(struct last_words *tail)
{
    buffer_free(&tail->bytes);
}
