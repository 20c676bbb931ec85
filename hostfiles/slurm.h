/* A Slurm job, as `scontrol -d show job` describes it with SLURM_TIME_FORMAT=%s. */
#pragma once

#include <stdint.h>

#include "hostfiles/hosts.h"

enum { SLURM_PART_LIMIT = 128 }; /* components of a heterogeneous job, as in Slurm */

/* Of a heterogeneous job, the nodes are those of all components, and the rest is the first's. */
struct slurm_job {
    char *state;
    char *partition, *qos; /* or NULL */
    bool is_batch, may_requeue;
    bool needs_gpu_total[SLURM_PART_LIMIT]; /* steps must ask with --gpus, not --gres */
    bool has_gpu_share;                     /* a part of a GPU, through MPS or shards */
    int64_t start_s, end_s, preempt_s;      /* Unix times; 0 for none */
    int restarts;
    bool has_time_limit, has_run_out, has_failed_node;
    struct strv logs;   /* the batch script's output files */
    struct hosts nodes; /* with their allocated_gpus and slurm_part */
};

/* Free the job after a failure too. */
int slurm_job_parse(const char *text, struct slurm_job *job, struct error *error);
bool slurm_job_is_live(const struct slurm_job *job);
bool slurm_job_has_gpus(const struct slurm_job *job);
void slurm_job_free(struct slurm_job *job);

enum slurm_fate {
    SLURM_RUNS_ON,
    SLURM_PREEMPTED, /* and in its grace time, where it must requeue itself */
    SLURM_EVICTED,   /* preempted, with no grace time left */
    SLURM_REQUEUED,  /* by Slurm or by someone's command */
    SLURM_TIMED_OUT,
    SLURM_NODE_FAILED,
    SLURM_CANCELLED,
};

/* What has become of the run that `start` described, given the job's description now. */
enum slurm_fate slurm_job_fate(const struct slurm_job *start, const struct slurm_job *now);

/* How many GPUs a task has to itself, given SLURMD_TRES_BIND. 0 if a node's tasks share theirs, as
 * with --gpu-bind=none, whatever --gpus-per-task says. */
int slurm_gpus_of_task(const char *bindings);

/* Where to look up a job's PreemptMode. Neither, for a Slurm before 24.05, which does nothing about
 * a job that ends in its grace time. */
struct slurm_preemption {
    bool is_by_partition, is_by_qos;
    bool requeues_by_default;
};

/* From `scontrol show config`. */
struct slurm_preemption slurm_preemption_parse(const char *config);
/* From `scontrol show partition`, or the PreemptMode that sacctmgr gives for a QOS. */
bool slurm_preemption_requeues(struct slurm_preemption preemption, const char *answer);
