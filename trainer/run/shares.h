/* Which rank takes which samples of a batch: equal work, or work by speed where speeds clearly
 * differ. Every rank works out all shares alone, so this uses only integers, which agree on any
 * two processors. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct task {
    int64_t sample, cost;
};

struct shares {
    int ranks;
    int64_t *weights;
    bool uneven;
    int contrary_steps; /* in a row, whose speeds spoke for changing `uneven` */
};

/* One rank's own speed, over its last few steps. Zeroed to start. */
struct meter {
    double work, seconds;
    bool warm;
};

void shares_start(struct shares *shares, int ranks);
void shares_free(struct shares *shares);
/* Takes every rank's meter_speed, after each step. */
void shares_learn(struct shares *shares, const int64_t *speeds);
/* Moves this rank's tasks to the front, and returns how many they are. */
int shares_take(const struct shares *shares, int rank, struct task *tasks, int count);

void meter_add(struct meter *meter, int64_t work, double seconds);
/* Work per second, or 0 while too little has been timed. */
int64_t meter_speed(const struct meter *meter);
