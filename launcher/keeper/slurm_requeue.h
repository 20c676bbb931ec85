/* Has Slurm run the batch job again.
 *
 * From 24.05, Slurm marks a job whose grace time has begun, and under PreemptMode=REQUEUE requeues
 * it when its script ends. `scontrol requeue` leaves that mark on, so the run that finishes would
 * be requeued too. There we end the script instead. */
#pragma once

#include "hostfiles/slurm.h"
#include "launcher/os/children.h"

/* Called once, perhaps inside slurm_requeue_start. `failure` is NULL once Slurm has agreed. */
typedef void slurm_requeue_cb(void *context, const char *failure);

/* The caller fills in the first five. */
struct slurm_requeue {
    struct children *children;
    const char *id;
    const struct slurm_job *job;
    slurm_requeue_cb *callback;
    void *context;

    struct slurm_preemption preemption;
    struct capture *command;
};

void slurm_requeue_start(struct slurm_requeue *requeue, bool is_in_grace_time);
/* A zeroed one is fine. */
void slurm_requeue_cancel(struct slurm_requeue *requeue);
