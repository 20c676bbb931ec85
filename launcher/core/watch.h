/* The coordinator's eye on a running attempt: it keeps the agents' vitals and has them judged. */
#pragma once

#include "launcher/core/gpu_faults.h"
#include "launcher/core/hangs.h"
#include "launcher/core/round.h"
#include "launcher/core/stragglers.h"

/* Zeroed, but for `say` and `context`. */
struct watch {
    scene_say_cb *say;
    void *context;
    bool said_model;

    struct scene scene; /* empty until an attempt's first vitals */
    struct hangs hangs;
    struct stragglers *stragglers;
    struct gpu_faults *gpu_faults;
    int64_t judged_ms;
};

/* For CONTROL_VITALS. */
void watch_take(struct watch *watch, const struct round *round, int64_t now_ms, int node,
                const struct control *message);
/* May add a hang to the round's verdict. */
void watch_judge(struct watch *watch, struct round *round, int64_t now_ms);
void watch_end_attempt(struct watch *watch);
