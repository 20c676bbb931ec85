/* The CUDA runtime. Each allocation ends at an unmapped page, starts as NaNs, and faults if the
 * host touches it between a transfer and the next work. Our kernels run only when something waits
 * for them or follows them, so a host that does not wait gets wrong results. */
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "tests/gpu/stand_in/stand_in.h"

namespace
{

constexpr size_t page_bytes = 4096, alignment_bytes = 256;

struct Allocation {
    char *pages;
    size_t mapped_bytes, bytes;
    int access;
};

std::map<const void *, Allocation> allocations;
size_t used_bytes;
thread_local int current_gpu = -1;
char the_stream;
std::deque<std::function<void()>> waiting;
/* Places in the stream. The host knows of no work that it has not waited for. */
uint64_t enqueued, done, awaited;
int event_count;

size_t rounded(size_t bytes, size_t multiple)
{
    return (bytes + multiple - 1) / multiple * multiple;
}

size_t all_bytes()
{
    return (size_t)setting("STAND_IN_MIB", 8192) << 20;
}

void protect(int access)
{
    for (auto &[start, allocation] : allocations)
        if (std::exchange(allocation.access, access) != access)
            mprotect(allocation.pages, allocation.mapped_bytes, access);
}

bool is_allocated(const void *start, size_t bytes)
{
    auto after = allocations.upper_bound(start);
    if (after == allocations.begin())
        return false;
    const auto &[first, allocation] = *std::prev(after);
    return (const char *)start + bytes <= (const char *)first + allocation.bytes;
}

void run_until(uint64_t place)
{
    for (; done < place; done++, waiting.pop_front()) {
        protect(PROT_READ | PROT_WRITE);
        waiting.front()();
    }
}

cudaError_t await(uint64_t place)
{
    run_until(place);
    awaited = std::max(awaited, place);
    return cudaSuccess;
}

} // namespace

struct CUevent_st {
    bool timed;
    uint64_t place;
    double ms;
};

double device_clock_ms;

bool is_device_memory(const void *address)
{
    return is_allocated(address, 1);
}

void enter_device(cudaStream_t stream)
{
    REQUIRE(stream == (cudaStream_t)&the_stream);
    run_until(enqueued);
    protect(PROT_READ | PROT_WRITE);
}

void enqueue(cudaStream_t stream, std::function<void()> work)
{
    REQUIRE(stream == (cudaStream_t)&the_stream);
    waiting.push_back(std::move(work));
    enqueued++;
}

bool take_memory(size_t bytes)
{
    if (used_bytes + bytes > all_bytes())
        return false;
    used_bytes += bytes;
    return true;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    REQUIRE(current_gpu >= 0);
    if (!take_memory(size))
        return cudaErrorMemoryAllocation;
    size_t mapped_bytes = rounded(size, page_bytes);
    char *pages = (char *)mmap(nullptr, mapped_bytes + page_bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED);
    memset(pages, 0xff, mapped_bytes);
    mprotect(pages, mapped_bytes + page_bytes, PROT_NONE);
    *devPtr = pages + mapped_bytes - rounded(size, alignment_bytes);
    allocations[*devPtr] = {pages, mapped_bytes, size, PROT_NONE};
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    await(enqueued);
    Allocation allocation = allocations.at(devPtr);
    munmap(allocation.pages, allocation.mapped_bytes + page_bytes);
    used_bytes -= allocation.bytes;
    allocations.erase(devPtr);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    *total = all_bytes();
    *free = *total - used_bytes;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    enter_device(stream);
    REQUIRE(is_allocated(devPtr, count));
    memset(devPtr, value, count);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    enter_device(stream);
    REQUIRE(is_allocated(dst, count) == (kind != cudaMemcpyDeviceToHost));
    REQUIRE(is_allocated(src, count) == (kind != cudaMemcpyHostToDevice));
    memcpy(dst, src, count);
    if (kind != cudaMemcpyDeviceToDevice)
        protect(PROT_NONE);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned)
{
    *pHost = aligned_alloc(page_bytes, size);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr)
{
    REQUIRE(waiting.empty());
    free(ptr);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = (int)setting("STAND_IN_GPUS", 1);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    int capability = (int)setting("STAND_IN_CAPABILITY", 90);
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "stand-in %d", device);
    prop->major = capability / 10;
    prop->minor = capability % 10;
    prop->multiProcessorCount = 4;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    REQUIRE(device < setting("STAND_IN_GPUS", 1) && (current_gpu < 0 || current_gpu == device));
    current_gpu = device;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned)
{
    REQUIRE(current_gpu >= 0);
    *pStream = (cudaStream_t)&the_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t)
{
    REQUIRE(allocations.empty() && event_count == 0);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t)
{
    return await(enqueued);
}

cudaError_t cudaStreamQuery(cudaStream_t)
{
    static int queries;
    if (++queries == setting("STAND_IN_FAILING_QUERY", 0))
        return cudaErrorNvlinkUncorrectable;
    return await(enqueued);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    *event = new CUevent_st{!(flags & cudaEventDisableTiming), 0, 0};
    event_count++;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    event_count--;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    enqueue(stream, [] {});
    *event = {event->timed, enqueued, device_clock_ms};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    return await(event->place);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    return event->place <= awaited ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    for (cudaEvent_t event : {start, end})
        REQUIRE(event->timed && event->place > 0 && event->place <= awaited);
    *ms = (float)(end->ms - start->ms);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    if (error == cudaErrorNvlinkUncorrectable)
        return "uncorrectable NVLink error";
    return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "out of memory";
}
