/* Slurm empties a batch job's log when it starts the job again, unless the job was submitted with
 * --open-mode=append, and it may kill us with no warning. So a hidden copy beside each log follows
 * it all along, and the next run puts that back. A failure here never harms the job. */
#pragma once

#include "base/strv.h"

/* `paths` may name a file twice, and things that are not files. */
struct slurm_logs *slurm_logs_open(const struct strv *paths, bool is_requeued);
void slurm_logs_follow(struct slurm_logs *logs);
/* Removes the copies unless the job may run again. */
void slurm_logs_close(struct slurm_logs *logs, bool may_run_again);
