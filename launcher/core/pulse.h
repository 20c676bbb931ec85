/* Reads what a rank writes to its heartbeat pipe: lines of NAME=VALUE, and Python stacks in
 * faulthandler's form. docs/monitoring.md gives the names that programs may use. */
#pragma once

#include "rendezvous/vitals.h"

enum { PULSE_LINE_BYTES = 1024, PULSE_PLACE_BYTES = 400 };

/* Zeroed at the start of an attempt. */
struct pulse {
    struct rank_vitals vitals; /* only its counts and its waiting are kept here */
    bool has_progressed;       /* these two are for the owner to clear */
    bool has_hook_spoken;
    int hook_pid; /* the process that holds our Python hook, or 0 */
    int64_t calls, beat_us;
    char place[PULSE_PLACE_BYTES], innermost[PULSE_PLACE_BYTES / 2];
    bool has_own_frame;
    /* A store that PyTorch is trying to reach and that is not likely to be there; else "". */
    char foreign_store[PULSE_PLACE_BYTES / 2];
    bool is_store_local; /* its address, and not only its port, is wrong */

    char line[PULSE_LINE_BYTES];
    size_t line_length;
};

void pulse_feed(struct pulse *pulse, int64_t now_us, const char *bytes, size_t length);
