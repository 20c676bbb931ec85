/* From flags to a launch. The launch points into the flags, which must outlive it. */
#pragma once

#include "launcher/cli/flags.h"
#include "launcher/keeper/launch.h"

/* Free the launch after a failure too. */
int settings_defaults(struct launch *launch, struct error *error);
int settings_make(const struct flags *flags, struct launch *launch, struct error *error);
void settings_free(struct launch *launch);

/* The parts. Each takes over from the one before. */
int settings_hosts(const struct flags *flags, struct launch *launch, struct error *error);
int settings_rendezvous(const struct flags *flags, struct launch *launch, struct error *error);
/* In place of either of those. A task of srun that has no part in the job exits in here. */
int settings_slurm(const struct flags *flags, struct launch *launch, struct error *error);
int settings_sync(const struct flags *flags, struct launch *launch, struct error *error);
int settings_environment(const struct flags *flags, struct launch *launch, struct error *error);

/* Looks up the other nodes' meeting place, waiting for a name that does not exist yet. */
int settings_resolve(struct launch *launch, struct error *error);
int settings_rendezvous_conf(const struct flags *flags, struct launch *launch, struct error *error);
/* --nnodes, into the policy. */
int settings_node_range(const struct flags *flags, struct policy *policy, struct error *error);
