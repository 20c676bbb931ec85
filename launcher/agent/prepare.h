/* Gets a node ready for a job: the working directory, the environment, the GPUs, the program and
 * the interfaces. Whatever is missing shows here, before any rank starts. */
#pragma once

#include "launcher/agent/program.h"
#include "launcher/agent/session.h"
#include "launcher/node/gpus.h"

/* `failure` is NULL if the node is ready. */
typedef void prepare_cb(void *context, const char *failure);

struct prepared {
    const char *workdir;
    struct strv env;
    struct strv nccl_conf;
    struct gpu_list gpus; /* those that ranks can see */
    struct program program;
    struct node_info info;

    struct arena arena;
    struct children *children;
    struct session *session;
    const struct job *job;
    prepare_cb *callback;
    void *context;
};

/* Changes this process's directory. The callback runs once, perhaps inside this call. */
void prepare_node(struct prepared *node, struct children *children, struct session *session,
                  const struct job *job, prepare_cb *callback, void *context);
/* From the ranks' environment. NULL if it is unset or empty. */
const char *prepared_variable(const struct prepared *node, const char *name);
void prepared_free(struct prepared *node);
