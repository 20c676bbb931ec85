/* What ddlaunch and its own agents say to each other, over the agent's standard input and output.
 *
 * The agent numbers its messages and keeps them until they are acknowledged, so they survive a
 * broken ssh connection. Acknowledgements are also its credit for sending output. */
#pragma once

#include "launcher/core/coordinator.h"

enum {
    CHANNEL_LIMIT_BYTES = 16 << 20,
    CHANNEL_WINDOW_BYTES = 1 << 20, /* unacknowledged, before an agent holds output back */
    CHANNEL_BEAT_MS = 1000,
    CHANNEL_ABSENT_MS = 5000, /* of silence, after which an agent stops waiting for its reader */
};

enum channel_type {
    /* From ddlaunch. */
    CHANNEL_JOB,      /* job */
    CHANNEL_ATTACH,   /* text: the name from PREPARED. Carry on an earlier agent's channel. */
    CHANNEL_DIAL,     /* dial */
    CHANNEL_ACK,      /* sequence; also the heartbeat */
    CHANNEL_INPUT,    /* bytes for rank 0; none at the end of input */
    CHANNEL_SIGNAL,   /* number: for the ranks, which go on */
    CHANNEL_STOP,     /* number: the signal for the ranks; code and text: how the job ends */
    CHANNEL_TIE,      /* number: a request that is granted. From an agent: a request, or 0. */
    CHANNEL_PATIENCE, /* number: 1 if stopping ranks have as long as Slurm allows */
    /* Before any JOB. text: a folder. The streams then carry launcher/sync/stream.h's frames. */
    CHANNEL_SYNC,
    CHANNEL_PULL,
    /* From an agent, not numbered. */
    CHANNEL_BEAT,
    CHANNEL_NO_AGENT, /* the answer to ATTACH, if there is none. A JOB may follow. */
    CHANNEL_VITALS,   /* placement, vitals */
    /* From an agent. */
    CHANNEL_PREPARED,    /* dial: how to reach this agent; text: its name for ATTACH */
    CHANNEL_MEMBERSHIP,  /* number: 1 on joining dial.succession's coordinator, 0 on losing it */
    CHANNEL_STARTED,     /* placement; number: how many ranks */
    CHANNEL_OUTPUT,      /* number: the rank; local_rank; code: 1 or 2; bytes: none at the end */
    CHANNEL_INPUT_TAKEN, /* send more */
    CHANNEL_NOTICE,      /* text about the job */
    CHANNEL_WARNING,     /* warning, text; number: the attempt */
    CHANNEL_NODE_NOTICE, /* text about this node, without its name */
    CHANNEL_PLAN,        /* text for --dry-run */
    CHANNEL_SIGNALLED,   /* number: a signal that came from Slurm */
    CHANNEL_UNSAVED,     /* a rank died of the signal to stop, and so saved nothing */
    CHANNEL_GPUS,        /* text: this node's, as gpus_describe gives them */
    CHANNEL_IMAGE,       /* text: which build of the image this node has */
    CHANNEL_FAILED,      /* code, text: this agent is done; number: 1 if its node is unfit */
    CHANNEL_ENDED,       /* code, text: the coordinator's verdict */
    CHANNEL_TYPE_COUNT,
};

/* Where the coordinator is. */
struct dial {
    enum {
        DIAL_OTHER,
        DIAL_SELF,
        DIAL_SELF_IF_FREE, /* whoever on this machine gets the port first */
        DIAL_ROLE_COUNT,
    } role;
    const char *host;
    struct token machine; /* zero if unknown */
    struct address *addresses;
    int address_count;
    int port; /* for DIAL_SELF, 0 means the agent's own */
    int index, roster;
    bool is_late; /* the job is under way, and its coordinator may be gone */
    struct succession succession;
};

struct channel_message {
    enum channel_type type;
    int64_t sequence;
    int number, code, local_rank;
    const char *text;
    struct blob bytes;
    struct job job;
    struct dial dial;
    struct placement placement;
    struct vitals vitals;
    struct warning warning;
};

void channel_encode(const struct channel_message *message, struct buffer *out);
/* `bytes` in the message points into the input. */
bool channel_decode(const void *bytes, size_t length, struct arena *arena,
                    struct channel_message *message);
/* A copy, without `bytes`, that lives as long as the arena. */
struct channel_message channel_copy(const struct channel_message *message, struct arena *arena);
