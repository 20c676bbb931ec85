/* What agents and the coordinator say to each other. Nothing here is a command, a path or a
 * variable: a peer can tell a node when to run its own program, and no more.
 *
 * A round is one network check, or one attempt. A link may be replaced at any time, so each side
 * repeats what it has said in the current round after a JOIN, and both ignore repeats. */
#pragma once

#include "base/address.h"
#include "rendezvous/vitals.h"

enum {
    CONTROL_VERSION = 1,
    CONTROL_LIMIT_BYTES = 16 << 20,
    NODE_LIMIT = 16384,
    SLOT_LIMIT = 1024,
    INTERFACE_LIMIT = 256,
};

/* An agent pings at this pace. Its lease runs from the last ping that was answered, so it ends
 * before the coordinator, which counts from a ping's arrival and waits longer, gives it up. */
enum {
    PING_MS = 500,
    SILENT_MS = 3000,
    AGENT_SLACK_MS = 1500, /* beyond --node-timeout, to redial after a blip of that length */
    GUARD_SLACK_MS = 1900,
    COORDINATOR_SLACK_MS = 2200, /* also covers the agent's killing its ranks */
    AGENT_REDIAL_MS = 700,       /* the same pair, after the other side closed the link */
    COORDINATOR_REDIAL_MS = 1500,
};

struct token {
    uint8_t bytes[16];
};

struct interface {
    const char *name;
    struct address address;
    int prefix_bits;
    int speed_mbps;      /* 0: unknown */
    bool is_last_resort; /* a VPN, or a bridge for containers */
    bool is_eligible;    /* the first address of an interface that the user's settings allow */
};

struct node_info {
    struct token token;   /* random: tells this agent from any other */
    struct token machine; /* the same for agents that share a loopback interface */
    struct token script;  /* a hash of the script; zero if there is none to compare */
    const char *name;
    int index; /* its place among the hosts; -1 to be given one */
    int slots;
    int min_nodes, max_nodes;
    int port, store_port;
    bool is_spare, has_gpus, has_nvswitch, has_rdma;
    struct interface *interfaces;
    int interface_count;
};

struct probe_target {
    int node, interface;
    struct address address;
    int port;
    struct token token;
    int failure; /* in the answer: an errno */
};

struct placement {
    int attempt, restarts_used;
    int64_t lost_ms; /* since the trouble began that ended the last attempt */
    int node_rank, node_count;
    int first_rank, world_size;
    struct address master_address;
    int master_port;
    int interface; /* of the node's own */
    bool disable_nvls, disable_rdma;
};

struct rank_exit {
    int local_rank;
    int code, signal;
    bool out_of_memory;
    bool was_told_to_stop;
    bool lost_a_peer;       /* its last words blame a connection to another rank */
    bool was_failing;       /* it had printed a traceback, before any signal of ours */
    int64_t failing_for_ms; /* how long ago that was */
    const char *last_words;
    const char *log_path;
};

enum control_type {
    /* From an agent. */
    CONTROL_JOIN,      /* node */
    CONTROL_PING,      /* sent_ms */
    CONTROL_PROBED,    /* round, targets: those that failed */
    CONTROL_RANK_EXIT, /* round, exit */
    CONTROL_IDLE,      /* round: every process of the attempt is gone */
    CONTROL_LEAVE,     /* text: this node is going */
    CONTROL_QUIT,      /* code, text: the user ends the job */
    CONTROL_VITALS,    /* round, vitals */
    /* From the coordinator. */
    CONTROL_PONG,    /* sent_ms */
    CONTROL_PROBE,   /* round, targets, addresses: who may use this node's store */
    CONTROL_START,   /* round, placement */
    CONTROL_STOP,    /* round, code: the signal */
    CONTROL_NOTICE,  /* text */
    CONTROL_WARNING, /* warning, text; round: the attempt */
    CONTROL_DISMISS, /* you were given up for lost */
    CONTROL_END,     /* code, text */
    CONTROL_TYPE_COUNT,
};

struct control {
    enum control_type type;
    int round;
    int code;
    int64_t sent_ms;
    const char *text;
    struct node_info node;
    struct probe_target *targets;
    int target_count;
    struct address *addresses;
    int address_count;
    struct placement placement;
    struct rank_exit exit;
    struct vitals vitals;
    struct warning warning;
};

void control_encode(const struct control *message, struct buffer *out);
bool control_decode(const void *bytes, size_t length, struct arena *arena, struct control *message);
/* A copy that lives as long as the arena. */
struct control control_copy(const struct control *message, struct arena *arena);

void control_code_addresses(struct codec *codec, struct address **addresses, int *count);
void control_code_placement(struct codec *codec, struct placement *placement);
bool token_equal(struct token a, struct token b);
