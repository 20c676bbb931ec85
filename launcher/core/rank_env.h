/* The variables that a rank gets, on top of its node's environment. */
#pragma once

#include "launcher/core/job.h"

/* The NCCL settings that we might otherwise make, from the environment and from nccl.conf. */
struct nccl_settings {
    const char *socket_ifname; /* NULL if unset */
    bool has_nvls_enable, has_ib_disable;
};

/* `conf` is the NAME=VALUE lines of the node's nccl.conf files. The result points into both. */
struct nccl_settings rank_env_nccl_settings(const struct strv *env, const struct strv *conf);

struct rank_env_facts {
    const struct job *job;
    const struct placement *placement;
    struct nccl_settings nccl;
    const char *interface;
    int slots;
};

/* What is the same for all of a node's ranks. */
void rank_env_for_node(struct strv *env, const struct rank_env_facts *facts);
void rank_env_for_rank(struct strv *env, const struct rank_env_facts *facts, int local_rank);

bool rank_env_looks_secret(const char *name);

/* How one of the caller's variables reaches other machines without --env. */
enum travel { TRAVEL_NEVER, TRAVEL_ALWAYS, TRAVEL_AS_PLACE };
enum travel rank_env_travel(const char *name);
