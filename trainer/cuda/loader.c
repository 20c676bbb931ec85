/* Three things overlap: the disk reads ahead, the host fills one buffer, and a kernel empties the
 * other across the bus, converting as it goes. */
#include "trainer/cuda/loader.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "trainer/cuda/linear_kernels.h"

enum { BUFFERS = 2, BUFFER_BYTES = 16 << 20 };
/* Linux reads no more for one piece of advice than its read-ahead, which is at least this. */
enum { ADVICE_BYTES = 128 << 10 };

struct loader {
    void *buffers[BUFFERS];
    cudaEvent_t emptied[BUFFERS];
    int next;
};

struct loader *loader_create(struct gpu *gpu)
{
    struct loader *loader = xcalloc(1, sizeof *loader);
    for (int i = 0; i < BUFFERS; i++) {
        gpu_ok(gpu, cudaHostAlloc(&loader->buffers[i], BUFFER_BYTES, cudaHostAllocMapped),
               "pinning host memory");
        gpu_ok(gpu, cudaEventCreateWithFlags(&loader->emptied[i], cudaEventDisableTiming),
               "making an event");
    }
    return loader;
}

void loader_destroy(struct gpu *gpu)
{
    for (int i = 0; gpu->loader && i < BUFFERS; i++) {
        if (gpu->loader->buffers[i])
            cudaFreeHost(gpu->loader->buffers[i]);
        if (gpu->loader->emptied[i])
            cudaEventDestroy(gpu->loader->emptied[i]);
    }
    free(gpu->loader);
}

/* Asks for the bytes up to `end`, and returns how far that has now been done. */
static uintptr_t read_ahead(uintptr_t asked, uintptr_t end)
{
    for (; asked < end; asked += ADVICE_BYTES)
        madvise((void *)asked, ADVICE_BYTES, MADV_WILLNEED);
    return asked;
}

void loader_send(struct gpu *gpu, struct host_array from, struct matrix to)
{
    struct loader *loader = gpu->loader;
    size_t row_bytes = to.columns * element_bytes(from.type);
    int rows = (int)(BUFFER_BYTES / row_bytes);
    if (rows == 0)
        gpu_fail(gpu, "a weight has rows of %d elements, which is too many", to.columns);
    uintptr_t start = (uintptr_t)from.data, end = start + to.rows * row_bytes;
    uintptr_t asked = start / ADVICE_BYTES * ADVICE_BYTES;
    for (int first = 0; first < to.rows && !gpu->failed; first += rows) {
        uintptr_t at = start + first * row_bytes, wanted = at + 4 * (size_t)BUFFER_BYTES;
        asked = read_ahead(asked, wanted < end ? wanted : end);
        struct matrix piece = matrix_rows(&gpu->device, to, first, smaller(rows, to.rows - first));
        int turn = loader->next;
        loader->next = (turn + 1) % BUFFERS;
        if (!gpu_ok(gpu, cudaEventSynchronize(loader->emptied[turn]), "loading weights"))
            return;
        memcpy(loader->buffers[turn], (const void *)at, piece.rows * row_bytes);
        gpu_convert(gpu, (struct host_array){loader->buffers[turn], from.type}, piece);
        gpu_ok(gpu, cudaEventRecord(loader->emptied[turn], gpu->stream), "loading weights");
    }
}
