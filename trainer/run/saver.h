/* Saving a run: its state is copied to the host at once, and a thread then writes the checkpoint
 * and the adapter. On a rank that is not a writer, these calls do nothing. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "trainer/run/checkpoint.h"
#include "trainer/run/run.h"

/* Set `run`, and zero the rest. */
struct saver {
    struct run *run;
    struct checkpoint checkpoint;
    pthread_t thread;
    bool busy;
    atomic_bool finished;
    int result;
    struct error error;
};

/* Starts saving the last completed step. A failure is told to the user, and training goes on. */
void saver_start(struct saver *saver);
/* Collects a save that has ended, or with `wait` the one in progress. */
void saver_collect(struct saver *saver, bool wait);
/* Saves, and returns when that is on the disk. */
int saver_save(struct saver *saver, struct error *error);
/* After a stop or a failure: saves without the other ranks, even if this disk's writer has died. */
void saver_rescue(struct saver *saver);
