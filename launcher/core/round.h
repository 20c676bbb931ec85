/* One try at running the job on a fixed set of nodes: the probes, then the ranks, then their end.
 * It tells the nodes what to do and collects their answers; the coordinator decides what follows.
 */
#pragma once

#include "launcher/core/compare.h"
#include "launcher/core/roster.h"
#include "launcher/core/verdict.h"

typedef void round_send_cb(void *context, int node, const struct control *message);

enum round_phase { ROUND_PROBING, ROUND_RUNNING, ROUND_STOPPING };

struct member {
    int node;
    int first_rank;
    bool is_done; /* it has answered the probe, or its ranks are gone, or it is lost */
};

struct round {
    struct roster *roster;
    round_send_cb *send;
    void *context;
    int number; /* grows from one set of messages to the next, over all rounds */
    enum round_phase phase;
    struct member *members;
    const struct node_info **infos;
    int count;
    int waiting; /* members that are not done */
    struct network *network;
    bool probes_all_addresses;
    struct mixture mixture;
    struct placement placement; /* the part that all members share */
    int stop_signal;
    struct verdict verdict;
};

/* Takes the nodes that the roster picks. Numbers start above `last_number`. */
struct round *round_create(struct roster *roster, int last_number, round_send_cb *send,
                           void *context);
void round_destroy(struct round *round);

int round_probe(struct round *round, struct error *error);
/* Once no probe is waiting: 1 if the network is settled, 0 after sending more probes, or -1. */
int round_judge_probes(struct round *round, struct error *error);
void round_start(struct round *round, int attempt, int restarts_used);
/* May be repeated with SIGKILL. */
void round_stop(struct round *round, int signal);

/* These three do nothing for a node that is not a member. */
void round_receive(struct round *round, int64_t now_ms, int node, const struct control *message);
void round_repeat(struct round *round, int node);
void round_give_up_on(struct round *round, int node);
