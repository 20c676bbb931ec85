/* What a container gets of its node, and what the agent inside is asked to do. */
#pragma once

#include "launcher/agent/prepare.h"
#include "launcher/spawn/docker.h"

struct container_plan {
    struct arena arena;
    struct strv client_env;
    struct docker_run run;
    struct channel_message job;
    char *log_folder; /* on the host, so that the logs outlast the container */
};

/* Free the plan after a failure too. */
int container_plan_make(struct container_plan *plan, const struct prepared *node,
                        struct error *error);
void container_plan_free(struct container_plan *plan);
