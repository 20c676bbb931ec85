/* Slurm's commands. Each agent is a step of its own, which gives it a pair of streams, exactly its
 * node's GPUs however unevenly they were allocated, and a life apart from the other agents. */
#pragma once

#include "hostfiles/slurm.h"
#include "launcher/os/capture.h"

enum {
    SRUN_START_LIMIT_MS = 600000, /* a node's prolog runs first */
    SLURM_ANSWER_LIMIT_MS = 60000,
};

/* The srun, still without a program, that gives one task all that the job has on `node`. */
void srun_command(const struct slurm_job *job, const struct host *node, struct strv *argv);
/* This process's variables, less those that srun would take for options. */
void srun_environment(const struct slurm_job *job, struct strv *env);

/* Starts `scontrol show job`, for scontrol_read_job to read. */
struct capture *scontrol_show_job(struct children *children, const char *id, capture_cb *callback,
                                  void *context, struct error *error);
/* Free the job after a failure too. */
int scontrol_read_job(const struct capture_result *result, struct slurm_job *job,
                      struct error *error);
/* Fails, with its words, unless the command succeeded. */
int scontrol_check(const struct capture_result *result, struct error *error);
