/* The coordinator's record of agents: who has joined, who is silent and who is lost. */
#pragma once

#include "base/error.h"
#include "launcher/core/job.h"

struct node {
    enum { NODE_ABSENT, NODE_JOINED, NODE_LOST } state;
    struct arena arena;
    struct node_info info;
    struct address peer; /* where its link came from */
    int64_t heard_ms;
    int64_t closed_ms; /* when it closed its link; 0 while it has one */
    bool is_silent;
    bool is_set_aside; /* it keeps failing, or it is leaving */
    bool is_leaving;
    bool is_barred; /* its later agents start out set aside */
    int place;      /* its node rank in the current round, or -1 */
};

struct roster {
    const struct policy *policy;
    struct node **nodes;
    int count;
    int own;   /* the node that the coordinator runs on, which cannot be lost */
    int first; /* where rank 0 last ran, or -1 */
    int absent, joined, usable, silent;
};

void roster_init(struct roster *roster, const struct policy *policy, int own);
void roster_free(struct roster *roster);

/* The number that this agent has or would get, or -1 and why it may not join. */
int roster_find(struct roster *roster, int64_t now_ms, const struct node_info *info,
                struct error *error);
/* For a number that is absent or lost, and that no attempt refers to any more. */
void roster_admit(struct roster *roster, int number, const struct control *join);
void roster_lose(struct roster *roster, int number);
void roster_set_aside(struct roster *roster, int number);
/* The nodes that have joined and are not leaving, even if they are set aside. */
int roster_count_willing(const struct roster *roster);
/* Takes back as many of those as the job cannot do without. */
void roster_recall(struct roster *roster);
void roster_set_silent(struct roster *roster, int number, bool is_silent);

/* Fills `numbers` with the nodes of the next attempt, and returns their count. Rank 0's last node
 * comes first, since its checkpoints may be there, and spares come last. */
int roster_pick(const struct roster *roster, int *numbers);
