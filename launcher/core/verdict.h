/* Finds the one first cause among everything that went wrong in an attempt.
 *
 * When a rank dies its peers fail too, and often exit before it does. So evidence is ranked by
 * kind first, and by the time at which the trouble began only within a kind. */
#pragma once

#include "rendezvous/control.h"

/* From the weakest. */
enum evidence {
    EVIDENCE_NONE,
    EVIDENCE_LOST_A_PEER,
    EVIDENCE_LEFT_EARLY,  /* exited with 0, and then others lost a peer */
    EVIDENCE_WAS_FAILING, /* printed a traceback, but had not exited when we stopped it */
    EVIDENCE_CRASHED,     /* a crash, but after complaining of a peer */
    EVIDENCE_FAILED,      /* a rank failed by itself, or a node went */
};

struct suspect {
    enum evidence evidence;
    int64_t since_ms;
    int node; /* the coordinator's number for it */
    int exit_code;
    char *headline;
    char *details; /* whole lines */
};

/* A zeroed verdict has seen nothing. */
struct verdict {
    struct suspect cause;
    struct suspect first_to_finish;
};

void verdict_add_exit(struct verdict *verdict, int64_t now_ms, int node, const char *host, int rank,
                      const struct rank_exit *exit);
void verdict_add_node(struct verdict *verdict, int64_t since_ms, int node, const char *headline);
void verdict_add_hang(struct verdict *verdict, int64_t since_ms, int node, const char *headline);
/* NULL if nothing failed. */
const struct suspect *verdict_cause(const struct verdict *verdict);
void verdict_clear(struct verdict *verdict);

/* For the agent, which holds the output: does this end of a rank's stderr blame a peer? */
bool verdict_blames_a_peer(const char *last_words);
/* Does this output show a program that is on its way down? */
bool verdict_shows_failure(const void *output, size_t length);
