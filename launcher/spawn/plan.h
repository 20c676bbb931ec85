/* How to reach one host with libssh so that the outcome is the one ssh would have. libssh's own
 * reading of the configuration silently drops much of it, so it is never used: a setting that is
 * not known here to be harmless means that there is no plan, and the system's ssh must do. */
#pragma once

#include "base/error.h"
#include "launcher/spawn/config_file.h"

struct destination {
    const char *host;
    const char *user; /* NULL: ssh's choice */
    int port;         /* 0: ssh's choice */
};

struct local_user {
    char *name;
    char *home;
};

struct plan {
    char *host_name;
    char *user;
    int port;
    char *known_as; /* its name in known_hosts */
    struct strv known_hosts_files;
    struct strv identity_files;
    bool named_identities; /* they are not just the defaults */
    bool use_agent;
    struct strv send_env; /* patterns */
    char *key_exchanges;
    char *ciphers;
    int alive_seconds; /* 0: the kernel's choice */
    int alive_count;
};

/* Free the plan after a failure too. */
int plan_make(struct plan *plan, const struct config_file *config, const struct local_user *local,
              const struct destination *destination, struct error *why_not);
void plan_free(struct plan *plan);

/* The host's value of one setting, whatever else applies to it: "none" if it has none, and NULL
 * where only ssh can tell. A ProxyCommand counts as a ProxyJump that only ssh can tell. */
const char *plan_look_up(const struct config_file *config, const struct local_user *local,
                         const struct destination *destination, const char *keyword);
