/* The hosts that pdsh's -w and -x name. A zeroed set is empty. */
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "base/strv.h"
#include "hostfiles/hosts.h"
#include "launcher/spawn/plan.h"

enum transport { TRANSPORT_DEFAULT, TRANSPORT_SSH, TRANSPORT_EXEC };

struct target {
    struct destination destination;
    enum transport transport;
};

struct targets {
    struct target *items;
    size_t count, capacity;
    bool named;         /* something chose hosts, as opposed to filtering them */
    struct hosts filed; /* of -H, which become items in targets_filter */
    struct strv excluded;
    struct strv kept_patterns;
    struct strv dropped_patterns;
    int include_count;
    struct arena memory;
};

int transport_parse(const char *name, enum transport *transport, struct error *error);

/* One argument of -w, or with `exclude` of -x. */
int targets_add(struct targets *targets, const char *argument, bool exclude, struct error *error);
/* A file of host lists, as ^FILE and WCOLL name. */
int targets_add_file(struct targets *targets, const char *path, struct error *error);
/* A host file of ddlaunch's. */
int targets_add_host_file(struct targets *targets, const char *path, struct error *error);
/* Applies the exclusions and patterns, wherever they stood. Leaving no host is an error. */
int targets_filter(struct targets *targets, struct error *error);
void targets_free(struct targets *targets);
