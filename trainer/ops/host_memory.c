#include "trainer/ops/host_memory.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256, HUGE_PAGE_BYTES = 2 << 20 };

static size_t alignment_for(size_t bytes)
{
    return bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : ALIGNMENT;
}

size_t host_span_bytes(size_t bytes)
{
    return bytes + alignment_for(bytes);
}

void *host_allocate(struct device *device, size_t bytes, struct error *error)
{
    (void)device;
    void *memory;
    if (posix_memalign(&memory, alignment_for(bytes), bytes ? bytes : 1) != 0) {
        error_write(error, "out of host memory: cannot allocate %zu MiB", bytes >> 20);
        return NULL;
    }
    if (bytes >= HUGE_PAGE_BYTES)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memset(memory, 0, bytes);
}

void host_release(struct device *device, void *memory)
{
    (void)device;
    free(memory);
}

void host_zero(struct device *device, void *memory, size_t bytes)
{
    (void)device;
    memset(memory, 0, bytes);
}

void host_upload(struct device *device, void *memory, const void *host, size_t bytes)
{
    (void)device;
    memcpy(memory, host, bytes);
}
