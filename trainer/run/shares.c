#include "trainer/run/shares.h"

#include <stdlib.h>

#include "base/alloc.h"

enum { FULL_WEIGHT = 1024 };
/* The slowest rank's speed, in percent of the fastest's, to start and to end uneven shares. */
enum { UNEVEN_BELOW = 80, EVEN_ABOVE = 92, CONVINCING_STEPS = 2 };

static const double meter_memory = 0.7, meter_least_seconds = 0.1, idle_credit = 1.03;

void shares_start(struct shares *shares, int ranks)
{
    *shares = (struct shares){.ranks = ranks, .weights = xcalloc(ranks, sizeof(int64_t))};
    for (int rank = 0; rank < ranks; rank++)
        shares->weights[rank] = FULL_WEIGHT;
}

void shares_free(struct shares *shares)
{
    free(shares->weights);
}

void shares_learn(struct shares *shares, const int64_t *speeds)
{
    int64_t slowest = INT64_MAX, fastest = 0;
    for (int rank = 0; rank < shares->ranks; rank++) {
        slowest = speeds[rank] < slowest ? speeds[rank] : slowest;
        fastest = speeds[rank] > fastest ? speeds[rank] : fastest;
    }
    if (slowest <= 0 || fastest <= 0)
        return;
    int64_t percent = 100 * slowest / fastest;
    bool contrary = shares->uneven ? percent > EVEN_ABOVE : percent < UNEVEN_BELOW;
    shares->contrary_steps = contrary ? shares->contrary_steps + 1 : 0;
    if (shares->contrary_steps == CONVINCING_STEPS) {
        shares->uneven = !shares->uneven;
        shares->contrary_steps = 0;
    }
    for (int rank = 0; rank < shares->ranks; rank++)
        shares->weights[rank] =
            shares->uneven ? 1 + (FULL_WEIGHT - 1) * speeds[rank] / fastest : FULL_WEIGHT;
}

/* A total order, so that it does not matter how qsort works. */
static int dearest_first(const void *left, const void *right)
{
    const struct task *a = left, *b = right;
    if (a->cost != b->cost)
        return a->cost > b->cost ? -1 : 1;
    return (a->sample > b->sample) - (a->sample < b->sample);
}

/* Each task in turn goes to the rank that would finish it first. */
int shares_take(const struct shares *shares, int rank, struct task *tasks, int count)
{
    const int64_t *weights = shares->weights;
    int64_t *loads = xcalloc(shares->ranks, sizeof *loads);
    int mine = 0;
    qsort(tasks, count, sizeof *tasks, dearest_first);
    for (int i = 0; i < count; i++) {
        int64_t cost = tasks[i].cost;
        int best = 0;
        for (int other = 1; other < shares->ranks; other++)
            if ((loads[other] + cost) * weights[best] < (loads[best] + cost) * weights[other])
                best = other;
        loads[best] += cost;
        if (best == rank)
            tasks[mine++] = tasks[i];
    }
    free(loads);
    return mine;
}

void meter_add(struct meter *meter, int64_t work, double seconds)
{
    if (work == 0) { /* so that a rank that was once slow is tried again */
        meter->work *= meter->work < 0x1p40 ? idle_credit : 1;
    } else if (meter->warm) { /* the first step pays for compiling kernels */
        meter->work = meter->work * meter_memory + (double)work;
        meter->seconds = meter->seconds * meter_memory + seconds;
    }
    meter->warm |= work > 0;
}

int64_t meter_speed(const struct meter *meter)
{
    return meter->seconds < meter_least_seconds ? 0 : 1 + (int64_t)(meter->work / meter->seconds);
}
