#include "launcher/keeper/notices.h"

#include <stdlib.h>
#include <string.h>

#include "hostfiles/hostlist.h"
#include "rendezvous/timer.h"

enum { FOLD_MS = 300, TEXTS_SHOWN = 20 };

struct folded_entry {
    char *text;
    struct strv hosts;
};

struct notices {
    struct viewers *viewers;
    struct record *record;
    struct folded waiting;
    struct timer *timer;
};

void folded_add(struct folded *folded, const char *host, const char *text)
{
    static const char OTHERS[] = "other messages, not shown";
    size_t at = 0;
    while (at < folded->count && at < TEXTS_SHOWN && strcmp(folded->entries[at].text, text) != 0)
        at++;
    if (at == folded->count) {
        folded->entries = xreallocarray(folded->entries, ++folded->count, sizeof *folded->entries);
        folded->entries[at] =
            (struct folded_entry){.text = xstrdup(at < TEXTS_SHOWN ? text : OTHERS)};
    }
    strv_add(&folded->entries[at].hosts, host);
}

static int compare_hosts(const void *a, const void *b)
{
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

char *folded_take(struct folded *folded)
{
    struct buffer lines = {0};
    for (size_t i = 0; i < folded->count; i++) {
        struct folded_entry *entry = &folded->entries[i];
        qsort(entry->hosts.items, entry->hosts.count, sizeof *entry->hosts.items, compare_hosts);
        char *hosts = hostlist_fold(&entry->hosts);
        buffer_printf(&lines, "%s%s: %s", i ? "\n" : "", hosts, entry->text);
        free(hosts);
        free(entry->text);
        strv_free(&entry->hosts);
    }
    free(folded->entries);
    *folded = (struct folded){0};
    return buffer_take(&lines);
}

static void show(struct notices *notices, const char *text)
{
    struct strv lines = {0};
    struct buffer shown = {0};
    strv_split(&lines, text, "\n");
    for (size_t i = 0; i < lines.count; i++) {
        buffer_add_text(&shown, "ddlaunch: ");
        for (const char *next = lines.items[i]; *next; next++) {
            if (next[0] == '\033' && next[1] == '[' &&
                next[2 + strspn(next + 2, "0123456789;")] == 'm')
                next = strchr(next, 'm'); /* a colour */
            else
                buffer_add_u8(&shown, (uint8_t)*next);
        }
        buffer_add_text(&shown, "\n");
    }
    text_blank_controls(shown.data, shown.length, "\n");
    if (lines.count) {
        viewers_send(notices->viewers, VIEW_STDERR, shown.data, shown.length);
        record_event(notices->record, "notice", json_pack("{so}", "text", json_text(text)));
    }
    strv_free(&lines);
    buffer_free(&shown);
}

void notices_flush(struct notices *notices)
{
    char *lines = folded_take(&notices->waiting);
    timer_stop(notices->timer);
    show(notices, lines);
    free(lines);
}

void notices_say(struct notices *notices, const char *format, ...)
{
    struct buffer text = {0};
    va_list args;
    va_start(args, format);
    buffer_vprintf(&text, format, args);
    va_end(args);
    notices_flush(notices);
    show(notices, buffer_text(&text));
    buffer_free(&text);
}

void notices_say_of(struct notices *notices, const char *host, const char *text)
{
    folded_add(&notices->waiting, host, text);
    if (!timer_is_set(notices->timer))
        timer_once(notices->timer, FOLD_MS);
}

static void flush_cb(void *notices)
{
    notices_flush(notices);
}

struct notices *notices_create(struct event_base *base, struct viewers *viewers,
                               struct record *record)
{
    struct notices *notices = xcalloc(1, sizeof *notices);
    *notices = (struct notices){
        .viewers = viewers, .record = record, .timer = timer_new(base, flush_cb, notices)};
    return notices;
}

void notices_destroy(struct notices *notices)
{
    free(folded_take(&notices->waiting));
    timer_free(notices->timer);
    free(notices);
}
