/* What an agent sees of its ranks and GPUs, and the warnings that the coordinator draws from it.
 * Counts only grow, so a report that is lost costs nothing. */
#pragma once

#include "rendezvous/codec.h"

enum { VITALS_MS = 500, VITALS_UNKNOWN = -1 };

enum rank_state { RANK_RUNNING, RANK_STOPPED, RANK_IN_KERNEL, RANK_EXITED, RANK_STATE_COUNT };

struct rank_vitals {
    enum rank_state state; /* of the rank or one of its children */
    int64_t state_ms;
    int64_t quiet_ms; /* since its last sign of progress, or its start */

    bool tells_waits; /* something reports `is_waiting` */
    bool is_waiting;  /* for other ranks */
    int64_t collectives;
    int64_t samples, busy_samples; /* how often it was looked at, and was not waiting */

    /* From heartbeats. */
    int64_t beats, step, step_us;
    int64_t busy_us, work;

    /* Places among the node's GPUs, or VITALS_UNKNOWN. */
    int gpu, stray_gpu;
    int stray_mib;

    /* These come from the node's files, so they cross only a private link. */
    const char *place;   /* in its Python code */
    const char *process; /* the one that is stopped or stuck */
};

/* NVML's bits. */
enum {
    THROTTLE_POWER_CAP = 0x4,
    THROTTLE_HARDWARE = 0x8,
    THROTTLE_SOFTWARE_THERMAL = 0x20,
    THROTTLE_HARDWARE_THERMAL = 0x40,
    THROTTLE_POWER_BRAKE = 0x80,
};

/* Any of these may be VITALS_UNKNOWN. */
struct gpu_reading {
    int celsius, percent, clock_mhz, throttle, ecc_errors, used_mib;
    bool is_lost, needs_reset;
};

struct gpu_vitals {
    int index; /* nvidia-smi's */
    const char *model;
    struct gpu_reading reading;
};

struct vitals {
    struct rank_vitals *ranks;
    int rank_count;
    struct gpu_vitals *gpus;
    int gpu_count;
    int64_t gpu_readings; /* grows with each one */
};

enum warning_kind {
    WARNING_STUCK,
    WARNING_HANG,
    WARNING_STRAGGLER,
    WARNING_GPU,
    WARNING_KIND_COUNT,
};

struct warning {
    enum warning_kind kind;
    bool is_over; /* ends the earlier one of this kind about these ranks */
    int *ranks;
    int rank_count;
};

void vitals_code(struct codec *codec, struct vitals *vitals);
void vitals_code_warning(struct codec *codec, struct warning *warning);
/* A copy that lives as long as the arena. */
struct vitals vitals_copy(const struct vitals *vitals, struct arena *arena);
/* The GPU that the rank works on, or NULL. */
const struct gpu_vitals *vitals_gpu_of(const struct vitals *vitals, int local_rank);
