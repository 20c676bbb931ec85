/* The command that runs an agent in a container, and what Docker's complaints mean. */
#pragma once

#include <sys/types.h>

#include "base/strv.h"

struct docker_run {
    const char *image, *name;
    const char *agent_path, *workdir;
    struct strv folders;   /* mounted at their own paths */
    struct strv variables; /* NAME=VALUE, in plain sight; or NAME, from the client's environment */
    const struct strv *arguments; /* the user's, which replace ours where the two would clash */
    char *gpus;                   /* "all", UUIDs with commas, or NULL for none */
    struct strv gpu_devices;      /* their files in /dev */
    char *cpus;                   /* NULL for all */
    bool is_rootless, limits_memlock;
};

void docker_run_command(const struct docker_run *run, struct strv *argv);
void docker_run_free(struct docker_run *run);

bool docker_refuses_memlock(const char *words);
/* Whether a --user among the arguments explains a failure, the client's or the agent's. */
bool docker_shuts_user_out(const struct docker_run *run, const char *words);
/* One line with the cause and the cure, from what the client said. The caller frees it. */
char *docker_explain(const char *words, const char *image);
