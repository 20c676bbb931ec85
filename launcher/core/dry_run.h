/* What --dry-run prints for one node. */
#pragma once

#include "launcher/core/rank_env.h"

/* `env` is the node's, before any rank's variables. Values that could be secret are masked. The
 * caller frees the text. */
char *dry_run_describe(const struct rank_env_facts *facts, const char *workdir,
                       const struct strv *argv, const struct strv *env);
/* Each word after a space, quoted for a shell, with the X of --token X and --api-key=X masked. */
void dry_run_add_command(struct buffer *text, const struct strv *argv);
