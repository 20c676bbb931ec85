/* The comm table: a backend's collectives. It is used only when there are two ranks or more.
 *
 * Every call blocks until it is done. A slow peer is waited for without limit, since the launcher
 * judges hangs. A call fails when a peer has gone, and within a fraction of a second of `*stop`
 * becoming non-zero. After a failure only `destroy` is called, and the device must still be able
 * to `download`, so that the rank can save. */
#pragma once

#include "trainer/ops/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "base/buffer.h"

struct comm_setup {
    int rank, ranks;
    const volatile int *stop; /* set by a signal handler or another thread; outlives the comm */
    /* The rendezvous store, for use during `connect`. `get` waits for the key, or for `*stop`,
     * and appends the value. */
    void *store;
    int (*set)(void *store, const char *key, const void *value, size_t length, struct error *error);
    int (*get)(void *store, const char *key, struct buffer *value, struct error *error);
};

struct comm;

/* What a collective returns in place of -1 where this rank's own device is the cause. */
enum { COMM_OWN_FAULT = -2 };

struct comm_ops {
    /* Takes all the device memory that it will need, and lowers `free_bytes` by that. */
    struct comm *(*connect)(struct device *device, const struct comm_setup *setup,
                            struct error *error);
    /* Never waits for a peer. */
    void (*destroy)(struct comm *comm);
    /* Sums device memory in place, after all earlier ops. Every rank gets the same bits. */
    int (*sum)(struct comm *comm, float *values, size_t count, struct error *error);
    /* Host memory, a few kilobytes at most: `all` gets each rank's `bytes`, in rank order. */
    int (*gather)(struct comm *comm, const void *mine, size_t bytes, void *all,
                  struct error *error);
    /* Host memory, of any size. */
    int (*broadcast)(struct comm *comm, void *host, size_t bytes, int root, struct error *error);
};

#ifdef __cplusplus
}
#endif
