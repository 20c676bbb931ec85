#include "launcher/core/pulse.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "base/number.h"

static const int64_t COUNT_LIMIT = (int64_t)1 << 55;
static const char FRAME_START[] = "  File \"", FRAME_MIDDLE[] = "\", line ";

static bool is_library(const char *file)
{
    return *file == '<' || strstr(file, "-packages/") || strstr(file, "/lib/python3") ||
           strstr(file, "/lib64/python3") || strstr(file, "ddlaunch_hook");
}

/* Frames come innermost first. The place is the first that is the user's own code. */
static void take_frame(struct pulse *pulse, char *file)
{
    char *middle = strstr(file, FRAME_MIDDLE), frame[sizeof pulse->innermost - 16];
    if (!middle || pulse->has_own_frame)
        return;
    *middle = '\0';
    const char *package = strstr(file, "-packages/");
    pulse->has_own_frame = !is_library(file);
    const char *shown = package ? strchr(package, '/') + 1 : file;
    size_t room = sizeof frame * 2 / 3;
    snprintf(frame, sizeof frame, "%.*s:%.*s", (int)room, shown + (MAX(strlen(shown), room) - room),
             (int)(sizeof frame - room - 2), middle + strlen(FRAME_MIDDLE));
    if (!*pulse->innermost) {
        snprintf(pulse->innermost, sizeof pulse->innermost, "%s", frame);
        snprintf(pulse->place, sizeof pulse->place, "%s", frame);
    } else if (pulse->has_own_frame) {
        snprintf(pulse->place, sizeof pulse->place, "%s, inside %s", frame, pulse->innermost);
    }
}

static void forget_place(struct pulse *pulse)
{
    *pulse->place = *pulse->innermost = '\0';
    pulse->has_own_frame = false;
}

static void note_progress(struct pulse *pulse, int64_t *count, int64_t value)
{
    pulse->has_progressed |= *count != value;
    *count = value;
}

static void add(int64_t *sum, int64_t value)
{
    *sum = MIN(*sum + value, COUNT_LIMIT);
}

static void take_step(struct pulse *pulse, int64_t now_us, int64_t step)
{
    struct rank_vitals *vitals = &pulse->vitals;
    if (vitals->beats++ && step > vitals->step) {
        int64_t latest_us = (now_us - pulse->beat_us) / (step - vitals->step);
        vitals->step_us = vitals->step_us ? (3 * vitals->step_us + latest_us) / 4 : latest_us;
    }
    pulse->beat_us = now_us;
    vitals->step = step;
    pulse->has_progressed = true;
}

static void take_waiting(struct pulse *pulse, bool is_waiting)
{
    struct rank_vitals *vitals = &pulse->vitals;
    pulse->has_progressed |= vitals->is_waiting != is_waiting;
    /* The first wait of a program that has no counts of its own is its rendezvous. */
    vitals->collectives += !pulse->hook_pid && vitals->is_waiting && !is_waiting;
    vitals->is_waiting = is_waiting;
    vitals->tells_waits = true;
}

static void take_number(struct pulse *pulse, int64_t now_us, const char *name, int64_t value)
{
    struct rank_vitals *vitals = &pulse->vitals;
    if (strcmp(name, "step") == 0) {
        take_step(pulse, now_us, value);
    } else if (strcmp(name, "busy_us") == 0) {
        add(&vitals->busy_us, value);
    } else if (strcmp(name, "work") == 0) {
        add(&vitals->work, value);
    } else if (strcmp(name, "waiting") == 0) {
        take_waiting(pulse, value);
    } else if (strcmp(name, "collectives") == 0) {
        note_progress(pulse, &vitals->collectives, value);
    } else if (strcmp(name, "calls") == 0) {
        note_progress(pulse, &pulse->calls, value);
    } else if (strcmp(name, "samples") == 0) {
        add(&vitals->samples, value);
    } else if (strcmp(name, "busy_samples") == 0) {
        add(&vitals->busy_samples, value);
    } else if (strcmp(name, "hook") == 0 && value <= INT_MAX) {
        pulse->hook_pid = (int)value;
        pulse->has_hook_spoken = true;
    }
}

static void take_line(struct pulse *pulse, int64_t now_us, char *line)
{
    if (text_starts_with(line, FRAME_START)) {
        take_frame(pulse, line + strlen(FRAME_START));
        return;
    }
    if (text_starts_with(line, "Stack"))
        forget_place(pulse);
    for (char *value; (value = strsep(&line, " "));) {
        const char *name = strsep(&value, "=");
        struct error unused;
        int64_t number;
        if (!value)
            continue;
        if (strcmp(name, "store") == 0 || strcmp(name, "local_store") == 0) {
            snprintf(pulse->foreign_store, sizeof pulse->foreign_store, "%s", value);
            pulse->is_store_local = *name == 'l';
        } else if (number_parse_int(value, 0, COUNT_LIMIT, &number, &unused) == 0) {
            take_number(pulse, now_us, name, number);
        }
    }
}

void pulse_feed(struct pulse *pulse, int64_t now_us, const char *bytes, size_t length)
{
    for (const char *next = bytes; next < bytes + length; next++) {
        if (*next == '\n') {
            pulse->line[pulse->line_length] = '\0';
            pulse->line_length = 0;
            take_line(pulse, now_us, pulse->line);
        } else if (pulse->line_length + 1 < sizeof pulse->line) {
            pulse->line[pulse->line_length++] = iscntrl((unsigned char)*next) ? ' ' : *next;
        }
    }
}
