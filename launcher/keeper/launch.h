/* Everything that the command line has settled, for the keeper to carry out. */
#pragma once

#include "hostfiles/slurm.h"
#include "launcher/core/channel.h"

enum spawner { SPAWNER_LOCAL, SPAWNER_SSH, SPAWNER_SRUN };

struct launch {
    struct arena arena;
    const char *name;
    enum spawner spawner;
    const char *home; /* the folder of this program */
    const char *agent_path;
    struct hosts hosts; /* for SPAWNER_LOCAL, this machine */
    struct job job;     /* before each host's own settings */
    bool slots_are_given;

    /* With a command for each node: where the coordinator is. */
    struct dial rendezvous;
    bool host_is_given; /* its role is settled, whatever the endpoint resolves to */
    /* torchrun's manners: stdout has no labels, and ranks get the very signal that stops the job.
     */
    bool acts_as_torchrun;
    bool stdout_is_terminal;

    /* For a job whose keeper was lost: its record's folder, and each host's name for ATTACH. */
    const char *adopted_from;
    const char **adopted_agents;

    bool syncs;
    int64_t sync_limit_bytes;
    struct strv pulled_paths;

    struct {
        const char *id;          /* as scontrol takes it; NULL outside Slurm */
        struct slurm_job job;    /* at our start; it has no state if scontrol is out of reach */
        bool is_first;           /* of the job's ddlaunch commands, if there is one on each node */
        int64_t save_before_ms;  /* the time limit; 0 for a program not known to save */
        const char *checkpoints; /* ddtrain's folder of them, or NULL */
    } slurm;

    bool detaches;
    int ssh_window;
    int64_t connect_timeout_ms;
    int terminal_fd; /* for ssh's prompts, or -1 */
};
