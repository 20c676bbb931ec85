/* The hosts of a job, in rank order, from host files and lists. A zeroed set is empty. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/strv.h"

enum { HOSTS_SLOTS_LIMIT = 1024 };

struct host {
    char *name;
    char *user;    /* NULL: ssh's choice */
    int port;      /* 0: ssh's choice */
    int slots;     /* 0: not given */
    char *gpus;    /* such as "0,1"; or "^3^1", places to take out in turn; or NULL */
    char *iface;   /* or NULL */
    char *workdir; /* or NULL */
    bool spare;
    int allocated_gpus; /* by Slurm */
    int slurm_part;     /* its component of a heterogeneous job */
    struct strv env;    /* NAME=VALUE */
};

struct hosts {
    struct host *items;
    size_t count;
};

/* No call leaves the set empty: that is an error. After any error, free the set. */

/* Errors name the file and the line. */
int hosts_read_file(struct hosts *hosts, const char *path, struct error *error);
/* -w with no host file: adds [user@]HOSTLIST. */
int hosts_add_list(struct hosts *hosts, const char *list, struct error *error);
/* -w with a host file: keeps only these. A name that is not in the set is an error. */
int hosts_keep(struct hosts *hosts, const char *list, struct error *error);
/* -x. A name that is not in the set is an error, since a typo would leave a sick host in. */
int hosts_exclude(struct hosts *hosts, const char *list, struct error *error);
/* For each host, where its name first comes in `names`, or -1. An unknown name is an error. */
int hosts_match(const struct hosts *hosts, const struct strv *names, long *matches,
                struct error *error);
/* Drops each host whose entry in `dropped` is true. */
int hosts_drop(struct hosts *hosts, const bool *dropped, struct error *error);
void hosts_free(struct hosts *hosts);
