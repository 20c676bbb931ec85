#include "trainer/cuda/contest.h"

static const double favourites_lead = 0.98;
static const char doing[] = "timing products";

static void record(struct gpu *gpu, cudaEvent_t *event)
{
    if (gpu_ok(gpu, cudaEventCreate(event), doing))
        gpu_ok(gpu, cudaEventRecord(*event, gpu->stream), doing);
}

/* A median, since a heat may include a wait for the host, or a burst of a cool GPU's clock. */
static double usual_seconds(struct gpu *gpu, const struct contest *self, int entrant)
{
    _Static_assert(CONTEST_ROUNDS == 4, "three rounds count");
    double of[CONTEST_ROUNDS];
    for (int round = 1; round < CONTEST_ROUNDS; round++) {
        const struct heat *heat = &self->heats[round * self->entrants + entrant];
        float ms = 0;
        gpu_ok(gpu, cudaEventElapsedTime(&ms, heat->start, heat->end), doing);
        of[round] = 1e-3 * ms / heat->work;
    }
    return fmax(fmin(of[1], of[2]), fmin(fmax(of[1], of[2]), of[3]));
}

static void decide_if_over(struct gpu *gpu, struct contest *self)
{
    cudaError_t status = cudaEventQuery(self->heats[self->heat_count - 1].end);
    if (status == cudaErrorNotReady || !gpu_ok(gpu, status, doing))
        return;
    double to_beat = INFINITY;
    for (int entrant = 0; entrant < self->entrants; entrant++) {
        self->seconds[entrant] = usual_seconds(gpu, self, entrant);
        if (self->seconds[entrant] < to_beat) {
            self->winner = entrant;
            to_beat = self->seconds[entrant] * (entrant == 0 ? favourites_lead : 1);
        }
    }
    self->decided = true;
    contest_free(self);
}

int contest_begin(struct gpu *gpu, struct contest *self, int work)
{
    if (self->heat_count == CONTEST_ROUNDS * self->entrants)
        decide_if_over(gpu, self);
    self->running = !self->decided && self->heat_count < CONTEST_ROUNDS * self->entrants;
    if (!self->running)
        return self->winner;
    self->heats[self->heat_count].work = work;
    record(gpu, &self->heats[self->heat_count].start);
    return self->heat_count++ % self->entrants;
}

void contest_end(struct gpu *gpu, struct contest *self)
{
    if (self->running)
        record(gpu, &self->heats[self->heat_count - 1].end);
}

void contest_free(struct contest *self)
{
    while (self->heat_count) {
        const struct heat *heat = &self->heats[--self->heat_count];
        if (heat->start)
            cudaEventDestroy(heat->start);
        if (heat->end)
            cudaEventDestroy(heat->end);
    }
}
