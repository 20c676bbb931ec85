/* Showing the steps on stdout: a bar on a terminal, and a line for each step elsewhere. */
#pragma once

#include <stdbool.h>

#include "trainer/ddlora.h"

/* Zeroed to start. */
struct progress {
    double tokens, seconds, steps; /* sums that forget old steps */
    int drawn;                     /* columns of the bar that is showing */
};

/* A ddlora_step_fn. */
void progress_show(void *context, const struct ddlora_step *step);
/* Ends the bar's line, so that something else can be printed. */
void progress_break(struct progress *progress);
