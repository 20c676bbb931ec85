/* A block's threads are coroutines. A warp runs as far as the next barrier before another starts,
 * and blocks take their warps in opposite orders, so that a missing barrier gives wrong results. */
#include <setjmp.h>
#include <ucontext.h>

#include "tests/gpu/stand_in/stand_in.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace
{

constexpr unsigned warp_size = 32, max_threads = 1024;
constexpr size_t stack_bytes = 64 << 10;

enum class Waits { for_warp, for_block, for_launch };

struct Thread {
    jmp_buf place;
    Waits waits;
    void *stack;
};

Thread threads[max_threads];
jmp_buf scheduler;
const std::function<void()> *current_kernel;

/* swapcontext would make a system call at every switch. */
void pause_thread(Waits waits)
{
    threads[threadIdx.x].waits = waits;
    if (!_setjmp(threads[threadIdx.x].place))
        _longjmp(scheduler, 1);
}

void thread_main()
{
    for (;;) {
        (*current_kernel)();
        pause_thread(Waits::for_launch);
    }
}

void start(Thread &thread)
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack = malloc(stack_bytes), 0, stack_bytes};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

Waits resume(unsigned number)
{
    threadIdx = {number, 0, 0};
    if (!_setjmp(scheduler)) {
        if (threads[threadIdx.x].stack)
            _longjmp(threads[threadIdx.x].place, 1);
        start(threads[threadIdx.x]);
    }
    return threads[threadIdx.x].waits;
}

Waits run_warp(unsigned warp)
{
    for (;;) {
        Waits first = resume(warp * warp_size);
        for (unsigned lane = 1; lane < warp_size; lane++)
            REQUIRE(resume(warp * warp_size + lane) == first);
        if (first != Waits::for_warp)
            return first;
    }
}

void run_block()
{
    unsigned warps = blockDim.x / warp_size;
    auto in_order = [=](unsigned turn) { return blockIdx.x % 2 ? warps - 1 - turn : turn; };
    for (Waits first = Waits::for_block; first != Waits::for_launch;) {
        first = run_warp(in_order(0));
        for (unsigned turn = 1; turn < warps; turn++)
            REQUIRE(run_warp(in_order(turn)) == first);
    }
}

} // namespace

void wait_for_block()
{
    pause_thread(Waits::for_block);
}

void wait_for_warp()
{
    pause_thread(Waits::for_warp);
}

void run_grid(dim3 blocks, dim3 block_threads, const std::function<void()> &kernel)
{
    REQUIRE(blocks.x > 0 && blocks.y > 0 && blocks.y <= 65535 && blocks.z == 1);
    REQUIRE(block_threads.x > 0 && block_threads.x <= max_threads);
    REQUIRE(block_threads.x % warp_size == 0 && block_threads.y * block_threads.z == 1);
    gridDim = blocks;
    blockDim = block_threads;
    current_kernel = &kernel;
    for (blockIdx.y = 0; blockIdx.y < blocks.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < blocks.x; blockIdx.x++)
            run_block();
}
