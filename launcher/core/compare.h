/* What differs between the nodes of an attempt, and what must be done about it. */
#pragma once

#include "rendezvous/control.h"

/* If the nodes hold different scripts, says which hold which; else NULL. The caller frees it. */
char *compare_scripts(const struct node_info *const *nodes, int count);

/* NCCL's ranks must agree on these, and do not find out by themselves. */
struct mixture {
    bool has_nvswitch, has_rdma; /* on some GPU nodes, but not on all */
};

struct mixture compare_hardware(const struct node_info *const *nodes, int count);
/* One line for each difference, saying what is set where, and why. */
void compare_explain(const struct node_info *const *nodes, int count, struct mixture mixture,
                     struct strv *lines);
