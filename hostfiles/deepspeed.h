/* What DeepSpeed's users bring along with a host file. */
#pragma once

#include "hostfiles/hosts.h"

/* --include and --exclude: HOSTLIST[:SLOT,SLOT][@...]. A slot is a GPU, so choosing among a host's
 * slots sets its `gpus` and `slots`. Hosts keep their order. */
int deepspeed_include(struct hosts *hosts, const char *filter, struct error *error);
int deepspeed_exclude(struct hosts *hosts, const char *filter, struct error *error);

/* Reads .deepspeed_env, or what DS_ENV_FILE names, from HOME and then from the current folder, if
 * it is there. `templates` receives NAME=VALUE items for deepspeed_env_apply. */
int deepspeed_env_read(struct strv *templates, struct error *error);
/* On the node: sets the variables in `env`, whose values replace each $NAME and ${NAME}. */
void deepspeed_env_apply(const struct strv *templates, struct strv *env);
