/* The comm table on NCCL. The communicator is non-blocking and every wait is a poll, so that a
 * rank sees a network error or a request to stop whatever its peers do. NCCL cannot tell that a
 * peer on the same machine has died: there the launcher's request to stop ends the wait. */
#include "trainer/cuda/nccl_comm.h"

#include <nccl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "trainer/cuda/gpu.h"

/* 2.18 does not report a network error in a collective, which then waits for ever. */
enum { LEAST_NCCL = 21900 };
enum { CONNECT_TIMEOUT_MS = 5 * 60 * 1000, FLUSH_TIMEOUT_MS = 2000, END_TIMEOUT_S = 2 };
enum { POLL_US = 20, STAGING_BYTES = 8 << 20, GATHER_BYTES_PER_RANK = 16 << 10 };
static const int64_t no_deadline = INT64_MAX;

struct comm {
    struct gpu *gpu;
    ncclComm_t nccl; /* NULL once it has been given up */
    int rank, ranks;
    const volatile int *stop;
    char *staging; /* on the GPU, for host memory on its way */
    size_t staging_bytes;
    bool cuda_failed; /* inside NCCL */
};

struct ending {
    ncclResult_t (*call)(ncclComm_t nccl);
    ncclComm_t nccl;
    int gpu;
};

static void *run_ending(void *argument)
{
    struct ending *job = argument;
    cudaSetDevice(job->gpu); /* or this thread would wake GPU 0 */
    job->call(job->nccl);
    free(job);
    return NULL;
}

/* Both of NCCL's ways to end may wait for the peers on this machine, an abort only after it has
 * ended NCCL's kernels. */
static void end(struct comm *self, ncclResult_t (*call)(ncclComm_t nccl))
{
    if (!self->nccl)
        return;
    struct ending *job = xcalloc(1, sizeof *job);
    *job = (struct ending){call, self->nccl, self->gpu->index};
    self->nccl = NULL;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += END_TIMEOUT_S;
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_ending, job) != 0)
        run_ending(job);
    else if (pthread_timedjoin_np(thread, NULL, &deadline) != 0)
        pthread_detach(thread);
}

static int check(struct comm *self, ncclResult_t result, struct error *error)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return 0;
    self->cuda_failed = result == ncclUnhandledCudaError;
    const char *detail = ncclGetLastError(NULL);
    return error_set(error, "NCCL: %s%s%s", ncclGetErrorString(result), *detail ? ": " : "",
                     detail);
}

/* Returns 1 when NCCL has done what it was asked, and the GPU too. */
static int poll_once(struct comm *self, struct error *error)
{
    ncclResult_t state = ncclSuccess;
    if (check(self, ncclCommGetAsyncError(self->nccl, &state), error) < 0 ||
        check(self, state, error) < 0)
        return -1;
    if (state == ncclInProgress) /* its kernel may not be in the stream yet */
        return 0;
    cudaError_t status = cudaStreamQuery(self->gpu->stream);
    if (status == cudaErrorNotReady)
        return 0;
    gpu_ok(self->gpu, status, "communicating");
    return gpu_result(self->gpu, error) < 0 ? -1 : 1;
}

static int finish(struct comm *self, ncclResult_t started, int64_t deadline_ms, struct error *error)
{
    int state = check(self, started, error);
    while (state == 0 && (state = poll_once(self, error)) == 0) {
        if (*self->stop)
            state = error_set(error, "stopped");
        else if (clock_now_ms() > deadline_ms)
            state = error_set(error, "NCCL: the other ranks did not answer in time");
        else
            usleep(POLL_US);
    }
    if (state < 0)
        end(self, ncclCommAbort);
    return state < 0 ? -1 : 0;
}

/* Bytes that this rank has sent may still be with NCCL's network thread, even after finalizing. An
 * abort would drop them, and leave a peer waiting. */
static void destroy(struct comm *self)
{
    struct error ignored;
    if (self->nccl)
        finish(self, ncclCommFinalize(self->nccl), clock_now_ms() + FLUSH_TIMEOUT_MS, &ignored);
    end(self, ncclCommDestroy);
    gpu_release(&self->gpu->device, self->staging);
    free(self);
}

static int share_id(struct comm *self, const struct comm_setup *setup, ncclUniqueId *id,
                    struct error *error)
{
    if (setup->rank == 0)
        return check(self, ncclGetUniqueId(id), error) < 0
                   ? -1
                   : setup->set(setup->store, "nccl", id, sizeof *id, error);
    struct buffer value = {0};
    int result = setup->get(setup->store, "nccl", &value, error);
    if (result == 0 && value.length != sizeof *id)
        result = error_set(error, "rank 0 sent an NCCL id of %zu bytes", value.length);
    if (result == 0)
        memcpy(id, value.data, sizeof *id);
    buffer_free(&value);
    return result;
}

static int check_version(struct comm *self, struct error *error)
{
    int version = 0;
    if (check(self, ncclGetVersion(&version), error) < 0)
        return -1;
    if (version < LEAST_NCCL)
        return error_set(error, "the NCCL that was found is %d.%d, and 2.19 or later is needed",
                         version / 10000, version / 100 % 100);
    return 0;
}

static size_t free_now(struct gpu *gpu)
{
    size_t free_bytes = 0, all_bytes;
    gpu_ok(gpu, cudaMemGetInfo(&free_bytes, &all_bytes), "measuring its memory");
    return free_bytes;
}

/* NCCL's buffers grow with the machine's links, to gigabytes. Left to itself it allocates them at
 * each algorithm's first use, when the model has filled the GPU. */
static int start_nccl(struct comm *self, ncclUniqueId id, struct error *error)
{
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    size_t before = free_now(self->gpu);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t started =
        ncclCommInitRankConfig(&self->nccl, self->ranks, id, self->rank, &config);
    if (finish(self, started, clock_now_ms() + CONNECT_TIMEOUT_MS, error) < 0)
        return -1;
    size_t taken = before - MIN(before, free_now(self->gpu));
    self->gpu->device.free_bytes -= MIN(taken, self->gpu->device.free_bytes);
    return gpu_result(self->gpu, error);
}

static int join(struct comm *self, const struct comm_setup *setup, struct error *error)
{
    ncclUniqueId id;
    if (check_version(self, error) < 0 ||
        !(self->staging = gpu_allocate(&self->gpu->device, self->staging_bytes, error)) ||
        share_id(self, setup, &id, error) < 0)
        return -1;
    return start_nccl(self, id, error);
}

static struct comm *connect_ranks(struct device *device, const struct comm_setup *setup,
                                  struct error *error)
{
    struct comm *self = xcalloc(1, sizeof *self);
    *self = (struct comm){.gpu = gpu_of(device),
                          .rank = setup->rank,
                          .ranks = setup->ranks,
                          .stop = setup->stop,
                          .staging_bytes =
                              STAGING_BYTES + (size_t)setup->ranks * GATHER_BYTES_PER_RANK};
    if (join(self, setup, error) == 0)
        return self;
    destroy(self);
    return NULL;
}

static int failure(const struct comm *self)
{
    return self->gpu->failed || self->cuda_failed ? COMM_OWN_FAULT : -1;
}

/* A GPU that has failed sends nothing, so that its peers never take its results for good ones. */
static int sum(struct comm *self, float *values, size_t count, struct error *error)
{
    if (gpu_result(self->gpu, error) < 0)
        return failure(self);
    ncclResult_t started =
        ncclAllReduce(values, values, count, ncclFloat32, ncclSum, self->nccl, self->gpu->stream);
    return finish(self, started, no_deadline, error) < 0 ? failure(self) : 0;
}

static int gather(struct comm *self, const void *mine, size_t bytes, void *all, struct error *error)
{
    struct device *device = &self->gpu->device;
    if (bytes * self->ranks > self->staging_bytes)
        return error_set(error, "cannot gather %zu bytes from each rank", bytes);
    char *own = self->staging + bytes * self->rank;
    gpu_upload(device, own, mine, bytes);
    if (gpu_result(self->gpu, error) < 0)
        return failure(self);
    ncclResult_t started =
        ncclAllGather(own, self->staging, bytes, ncclUint8, self->nccl, self->gpu->stream);
    if (finish(self, started, no_deadline, error) < 0 ||
        gpu_download(device, all, self->staging, bytes * self->ranks, error) < 0)
        return failure(self);
    return 0;
}

static int broadcast_piece(struct comm *self, void *host, size_t bytes, int root,
                           struct error *error)
{
    struct device *device = &self->gpu->device;
    if (self->rank == root)
        gpu_upload(device, self->staging, host, bytes);
    if (gpu_result(self->gpu, error) < 0)
        return -1;
    ncclResult_t started = ncclBroadcast(self->staging, self->staging, bytes, ncclUint8, root,
                                         self->nccl, self->gpu->stream);
    if (finish(self, started, no_deadline, error) < 0)
        return -1;
    return self->rank == root ? 0 : gpu_download(device, host, self->staging, bytes, error);
}

static int broadcast(struct comm *self, void *host, size_t bytes, int root, struct error *error)
{
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t piece = bytes - done < STAGING_BYTES ? bytes - done : STAGING_BYTES;
        if (broadcast_piece(self, (char *)host + done, piece, root, error) < 0)
            return failure(self);
    }
    return 0;
}

const struct comm_ops nccl_comm = {connect_ranks, destroy, sum, gather, broadcast};
