/* Asking for memory before it is needed, so that it arrives while the core multiplies. None of this
 * reads the memory, and so an address outside it does no harm. */
#pragma once

#include "trainer/cpu/cpu.h"

ELEMENT void fetch_bytes(const void *start, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += LINE_BYTES)
        __builtin_prefetch((const char *)start + at);
}

ELEMENT void fetch_to_second_cache(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 2);
}

enum { FETCHED_LINES = 4 };

/* Goes through some matrices a few lines at a time: asking for all at once would stall the core. */
struct fetch {
    const struct operand *waiting;
    int count;
    /* The present matrix, as contiguous runs. */
    uintptr_t next, run_end;
    size_t run_bytes, step_bytes;
    int runs;
};

/* Takes up the next matrix, if the last is done. */
ELEMENT void fetch_prepare(struct fetch *fetch)
{
    if (fetch->runs > 0 || !fetch->count)
        return;
    struct operand of = *fetch->waiting++;
    fetch->count--;
    if (of.column_step != 1)
        of = transposed(of);
    fetch->run_bytes = of.columns * element_bytes(of.type);
    fetch->step_bytes = of.row_step * element_bytes(of.type);
    fetch->runs = of.rows;
    fetch->next = (uintptr_t)of.data;
    fetch->run_end = fetch->next + fetch->run_bytes;
}

ELEMENT void fetch_more(struct fetch *fetch)
{
    for (int line = 0; line < FETCHED_LINES && fetch->runs > 0; line++) {
        fetch_to_second_cache(fetch->next);
        fetch->next = (fetch->next | (LINE_BYTES - 1)) + 1;
        if (fetch->next >= fetch->run_end) {
            fetch->run_end += fetch->step_bytes;
            fetch->next = fetch->run_end - fetch->run_bytes;
            fetch->runs--;
        }
    }
}
