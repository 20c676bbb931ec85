/* A stand-in for a GPU, so that the CUDA backend's own kernels and host code can be tested where
 * there is none. It follows NVIDIA's documentation and ends the process at any call that breaks
 * it. It says nothing of how NVIDIA's libraries really behave, nor of speed.
 *
 *   STAND_IN_GPUS        how many there are (1)
 *   STAND_IN_CAPABILITY  of each (90)
 *   STAND_IN_MIB         its memory (8192)
 *   STAND_IN_NCCL_MIB    what NCCL takes of that: at its first sum, unless told to at once (0)
 *   STAND_IN_NCCL        that library's version, as it gives it (the header's)
 *   STAND_IN_CUBLASLT    the same
 *   STAND_IN_FAULTY      its products are too large by so many thousandths (0)
 *   STAND_IN_FAULTY_FP8  the same, for those in FP8 alone
 *   STAND_IN_NO_BIAS     if 1, it has no algorithm for a product with a bias
 *   STAND_IN_FAILING_QUERY     this look at the stream, from 1, finds a fault of the hardware
 *   STAND_IN_NO_ROOM_FOR_NCCL  if 1, NCCL cannot allocate what its first sum needs */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "stand-in: %s:%d needs %s\n", __FILE__, __LINE__, #condition);         \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

inline long setting(const char *name, long usual)
{
    const char *text = getenv(name);
    return text ? strtol(text, nullptr, 10) : usual;
}

/* Comes before any work on device memory that is done at once. */
void enter_device(cudaStream_t stream);
/* For work that is done as late as the order of the stream allows. */
void enqueue(cudaStream_t stream, std::function<void()> work);
/* The time that events record passes only by this. */
extern double device_clock_ms;
bool is_device_memory(const void *address);
/* For a library's own use, if there is room. */
bool take_memory(size_t bytes);

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

void run_grid(dim3 blocks, dim3 threads, const std::function<void()> &kernel);
void wait_for_block();
void wait_for_warp();
