/* A job with no processes and no sockets. The coordinator, the lease and the election are the real
 * ones; agents, ranks, the keeper and the network are small models. Each node has one rank. */
#pragma once

#include "launcher/core/coordinator.h"
#include "launcher/core/election.h"
#include "launcher/core/lease.h"

enum { STEP_MS = 100 };

struct packet;

/* One direction of a link: in order, but as late as the network makes it. */
struct pipe {
    struct packet *first, *last;
};

struct sim_node {
    struct world *world;
    char name[16];
    int side;                /* of a partition */
    int64_t stalled_till_ms; /* its present link delivers nothing; a new one works */

    bool is_alive, is_joined, is_abandoning, has_link, is_admitted, is_late;
    int64_t revive_ms, heard_ms, pinged_ms;
    struct token token;
    struct lease lease;
    int epoch, leader; /* whom it was told to dial */
    int link_leader, link_epoch;
    enum standing standing;
    struct pipe up, down;
    int round;
    struct control reports[3];
    int report_count;

    struct coordinator *coordinator;
    int tie_request; /* for the keeper; -1 if it has heard the latest */

    /* Its rank. */
    int64_t attempt; /* 0 if none runs; else unique over all coordinators */
    int64_t exit_ms, failing_since_ms;
    struct rank_exit exit;
    int world_size;
};

struct world {
    uint64_t seed;
    int64_t now_ms;
    struct policy policy;
    int count;
    struct sim_node *nodes;
    int longest_delay_ms;
    int64_t work_ms, worked_ms; /* with all ranks running */
    int keeper_side;            /* -1: it reaches both */
    struct election election;
    struct succession succession;
    bool leader_lives;
    int64_t leaderless_ms;

    int64_t live_attempt;
    int live_ranks, starts;
    bool is_work_done, is_attempt_broken, has_ended;
    int exit_code;
    char first_cause[128];
    const char *violation;
    long messages;
};

/* The nodes beyond the policy's most are spares. */
void world_init(struct world *world, uint64_t seed, struct policy policy);
void world_free(struct world *world);
void world_step(struct world *world);

/* The rank raises now and exits within two seconds. Its peers may well exit before it. */
void world_crash_rank(struct world *world, int node);
void world_kill_agent(struct world *world, int node);
