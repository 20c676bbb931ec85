/* Finds the fastest of several ways to do a job that comes again and again. Each takes its turn at
 * the real job, between two events, so no work is added and the host never waits. */
#pragma once

#include "trainer/cuda/gpu.h"

/* The first round loads the kernels, and does not count. */
enum { CONTEST_MAX_ENTRANTS = 8, CONTEST_ROUNDS = 4 };

struct heat {
    cudaEvent_t start, end;
    int work;
};

/* Starts zeroed but for `entrants`. The first entrant is the favourite, which must be clearly
 * beaten. */
struct contest {
    int entrants;
    struct heat heats[CONTEST_ROUNDS * CONTEST_MAX_ENTRANTS];
    int heat_count;
    bool running, decided;
    int winner;
    double seconds[CONTEST_MAX_ENTRANTS]; /* once decided: for a unit of work */
};

/* These enclose each job. Returns the entrant that is to do it. */
int contest_begin(struct gpu *gpu, struct contest *contest, int work);
void contest_end(struct gpu *gpu, struct contest *contest);

void contest_free(struct contest *contest);
