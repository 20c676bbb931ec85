/* What ddlaunch asks of one node. In a job that was decoded, absent texts are "". */
#pragma once

#include "rendezvous/link.h"

enum {
    EXIT_USAGE = 2,
    EXIT_PREEMPTED = 75,
    EXIT_HUNG = 124, /* as timeout(1) has it */
    EXIT_OWN_FAILURE = 125,
};

/* Slurm signals a job's processes one after another, and node after node. Whoever sees a sign of
 * its SIGTERM waits this long for the rest, since a second one would cut a rank's save short. */
enum { SLURM_SPREAD_MS = 2000 };

enum run_mode {
    RUN_BY_NAME, /* under Python if it ends in .py, else as it is */
    RUN_SCRIPT,  /* under Python, unless it is plainly something else */
    RUN_MODULE,
    RUN_PROGRAM,
    RUN_DOCTOR, /* the agent's own file examines the node */
    RUN_MODE_COUNT,
};

/* Values of `slots` that the node works out. */
enum { SLOTS_GPUS_OR_ONE = 0, SLOTS_GPUS = -1, SLOTS_CPUS = -2, SLOTS_GPUS_OR_CPUS = -3 };

/* The rules that the coordinator applies. */
struct policy {
    int min_nodes, max_nodes;
    int roster; /* how many agents there are, each with its index; 0: any may come */
    int max_restarts;
    int64_t node_timeout_ms, join_timeout_ms, last_call_ms;
    int64_t hang_notice_ms, hang_timeout_ms; /* a timeout of 0 is none */
    bool has_one_launcher; /* one ddlaunch watches all nodes, rather than one on each */
};

struct job {
    const char *run_id;
    struct secret secret;
    bool is_private; /* the secret is more than the run's id */
    bool is_on_one_machine;
    bool is_dry_run;
    bool has_no_hook;      /* nothing of ours is loaded into Python */
    bool outlives_channel; /* over ssh, where a broken channel may be a laptop asleep */
    struct policy policy;
    int64_t shutdown_timeout_ms;

    enum run_mode run_mode;
    struct strv command;
    const char *workdir;
    const char *setup;
    const char *caller_python; /* the interpreter of the caller's environment */
    const char *caller_path;
    struct strv place_env;    /* folders, for nodes that have them and set none of their own */
    struct strv carried_env;  /* --setup may change these */
    struct strv template_env; /* from .deepspeed_env, with $NAME still to be replaced */
    struct strv given_env;    /* from --env and the host file: these win */
    bool has_terminal;
    int terminal_columns;

    const char *role;
    const char *log_dir;
    const char *redirects, *tee, *shown_ranks; /* in torchrun's syntax */
    const char *tee_prefix;
    struct strv stdout_filters, stderr_filters;
    const char *numa_binding;
    const char *handled_signals;
    bool replaces_macros; /* ${local_rank} in arguments */
    bool has_virtual_local_rank;
    bool rank0_hosts_store;

    bool is_under_slurm; /* whose signals go to every process of the job, ranks included */
    int allocated_gpus;  /* to this node; 0 if that is not known */
    const char *image;
    struct strv docker_arguments;
    bool is_contained; /* this agent runs in the image, for one on the host */

    const char *host;
    int slots;
    bool is_spare;
    const char *gpus, *iface;
};

void job_code(struct codec *codec, struct job *job);
/* Whether the job can go on without one of its nodes. */
bool policy_is_flexible(const struct policy *policy);
/* Whether an attempt can follow one that failed. */
bool policy_allows_restarts(const struct policy *policy);
