/* ddlaunch's command line, as text. It is read as torchrun reads its own: '_' for '-', unique
 * abbreviations, defaults from PET_ variables, and everything after the program is the program's.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/strv.h"

enum flag {
    FLAG_HOSTFILE,
    FLAG_HOSTS,
    FLAG_EXCLUDE_HOSTS,
    FLAG_INCLUDE,
    FLAG_EXCLUDE,
    FLAG_ENV,
    FLAG_SETUP,
    FLAG_WORKDIR,
    FLAG_SYNC,
    FLAG_SYNC_LIMIT,
    FLAG_PULL,
    FLAG_IMAGE,
    FLAG_DOCKER_ARG,
    FLAG_SAVE_BEFORE,
    FLAG_SPARES,
    FLAG_NODE_TIMEOUT,
    FLAG_HANG_NOTICE,
    FLAG_HANG_TIMEOUT,
    FLAG_NO_HOOK,
    FLAG_CONNECT_TIMEOUT,
    FLAG_FANOUT,
    FLAG_STORE,
    FLAG_NAME,
    FLAG_DETACH,
    FLAG_DRY_RUN,
    FLAG_VERSION,
    FLAG_HELP,

    /* torchrun's later flags stand apart, so that they take no abbreviation from its earlier ones.
     */
    FIRST_PET_FLAG,
    FLAG_LINE_PREFIX = FIRST_PET_FLAG,
    FLAG_EXIT_BARRIER_TIMEOUT,

    FIRST_TORCHRUN_FLAG,
    FLAG_NPROC_PER_NODE = FIRST_TORCHRUN_FLAG,
    FLAG_NNODES,
    FLAG_MAX_RESTARTS,
    FLAG_SHUTDOWN_TIMEOUT,
    FLAG_MODULE,
    FLAG_NO_PYTHON,
    FLAG_RUN_PATH,
    FLAG_STANDALONE,
    FLAG_RDZV_BACKEND,
    FLAG_RDZV_ENDPOINT,
    FLAG_RDZV_ID,
    FLAG_RDZV_CONF,
    FLAG_NODE_RANK,
    FLAG_MASTER_ADDR,
    FLAG_MASTER_PORT,
    FLAG_LOCAL_ADDR,
    FLAG_ROLE,
    FLAG_LOG_DIR,
    FLAG_REDIRECTS,
    FLAG_TEE,
    FLAG_LOCAL_RANKS_FILTER,
    FLAG_STDOUT_FILTERS,
    FLAG_STDERR_FILTERS,
    FLAG_NUMA_BINDING,
    FLAG_VIRTUAL_LOCAL_RANK,
    FLAG_SIGNALS_TO_HANDLE,
    FLAG_MONITOR_INTERVAL,
    FLAG_START_METHOD,
    FLAG_EVENT_LOG_HANDLER,
    FLAG_LOGS_SPECS,
    FLAG_COUNT,
};

/* A zeroed set is empty. */
struct flags {
    struct strv values[FLAG_COUNT]; /* every occurrence; "" for a switch */
    struct strv command;
};

int flags_parse(struct flags *flags, int argc, char **argv, struct error *error);
void flags_free(struct flags *flags);
/* Prints the help or the version, if one was asked for, and says whether it did. */
bool flags_answer(const struct flags *flags);

/* The last value, or NULL. */
const char *flags_get(const struct flags *flags, enum flag flag);
/* Without the dashes. */
const char *flags_name(enum flag flag);
/* These leave `value` alone if the flag is absent, and name the flag in an error. */
int flags_get_int(const struct flags *flags, enum flag flag, int min, int max, int *value,
                  struct error *error);
int flags_get_duration(const struct flags *flags, enum flag flag, int64_t *value_ms,
                       struct error *error);
