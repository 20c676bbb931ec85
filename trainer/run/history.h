/* What each step measured. Checkpoints carry it, so metrics.jsonl and the TensorBoard file are
 * made anew on resuming and hold each step once, whichever node had them before. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* As it lies in a checkpoint. Record 0 is the state before training: only its last two count. */
struct record {
    double loss, grad_norm, lr, tokens, seconds;
    double time;      /* since 1970 */
    double eval_loss; /* or NaN */
};

struct history {
    struct record *records; /* [step + 1] */
    int64_t step, capacity;
    int64_t written; /* the last step in the files, or -1 if they must be made anew */
    char *events_path;
};

void history_start(struct history *history);
void history_free(struct history *history);
/* Sets the record's time. */
void history_add(struct history *history, struct record record);
/* `records` need not be aligned. */
void history_restore(struct history *history, const void *records, int64_t step);
/* Whether `out` has a metrics.jsonl that some other program wrote. */
bool history_is_foreign(const char *out);
/* After history_restore: keeps the files in `out` if they are just what would be written anew. */
void history_adopt(struct history *history, const char *out);
/* Brings the files in `out` up to date, also after an earlier failure. */
int history_write(struct history *history, const char *out, struct error *error);
