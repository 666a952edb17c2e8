// GPU threads as coroutines. Each runs until it reaches a barrier, and blocks run one at a time.
#include <cstdio>
#include <cstring>
#include <ucontext.h>

const unsigned THREADS = 256, WARP = 32, STACK_BYTES = (1 << 18) + 320;  // Staggers cache sets.
typedef void* JumpBuffer[5];
struct Barrier { unsigned arrived, generation; void* site; };

struct Index { unsigned x; } threadIdx, blockIdx;
static JumpBuffer scheduler, contexts[THREADS];
alignas(64) static char stacks[THREADS][STACK_BYTES];
static Barrier block_barrier, warp_barriers[THREADS / WARP], exchange_barriers[THREADS / WARP];
static bool is_done[THREADS], has_progressed;
static long long lane_values[2][THREADS];
static void (*kernel)(const long long*);
static const long long* args;
static char error_message[200];

// swapcontext would make a system call each time.
[[gnu::noipa]] static void jump_to(JumpBuffer to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] static void switch_context(JumpBuffer from, JumpBuffer to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}
static void yield() { switch_context(contexts[threadIdx.x], scheduler); }

static void report_error(const char* message) {
    snprintf(error_message, sizeof error_message,
             "block %u, thread %u: %s", blockIdx.x, threadIdx.x, message);
    jump_to(scheduler);
}

#include "sanitizer.h"

static void run_thread() {
    for (;; is_done[threadIdx.x] = has_progressed = true) {
        yield();
        kernel(args);
        clear_pending_loads();
    }
}

[[gnu::noipa]] static void start_thread(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, run_thread, 0);
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

[[gnu::constructor]] static void reset_threads() {
    block_barrier = {};
    for (unsigned thread = 0; thread < THREADS; ++thread) {
        warp_barriers[thread / WARP] = exchange_barriers[thread / WARP] = {};
        start_thread(thread);
        clear_pending_loads();
    }
}

static void wait_at_barrier(Barrier& barrier, unsigned thread_count, void* site = nullptr) {
    const unsigned generation = barrier.generation;
    if (barrier.arrived && barrier.site != site)
        report_error("threads wait at different barriers");
    barrier.site = site, has_progressed = true;
    if (++barrier.arrived == thread_count) barrier = {0, generation + 1};
    while (barrier.generation == generation) yield();
}

static void run_block() {
    std::memset(is_done, false, THREADS);
    while (std::memchr(is_done, false, THREADS)) {
        has_progressed = false;
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
            if (!is_done[threadIdx.x]) switch_context(scheduler, contexts[threadIdx.x]);
            if (*error_message) return;
        }
        if (!has_progressed) {
            snprintf(error_message, sizeof error_message,
                     "block %u: not all threads reach a barrier", blockIdx.x);
            return;
        }
    }
}

extern "C" {
void __syncthreads() {
    clear_pending_loads();
    wait_at_barrier(block_barrier, THREADS, __builtin_return_address(0));
}

void __syncwarp() { wait_at_barrier(warp_barriers[threadIdx.x / WARP], WARP); }

// All-gathers `value` in the warp. Double buffering lets a lane run at most one exchange ahead.
void exchange_in_warp(long long value, long long* results) {
    Barrier& barrier = exchange_barriers[threadIdx.x / WARP];
    long long* buffer = lane_values[barrier.generation % 2];
    buffer[threadIdx.x] = value;
    wait_at_barrier(barrier, WARP);
    std::memcpy(results, buffer + threadIdx.x / WARP * WARP, WARP * sizeof value);
}

// Returns the first error message, or an empty string.
const char* run_grid(void (*body)(const long long*), unsigned block_count,
                     const long long* kernel_args, const Extent* extents, Extent shared) {
    kernel = body, args = kernel_args, *error_message = 0;
    register_regions(extents, shared);
    // Run the blocks in reverse, because CUDA guarantees no order.
    for (blockIdx.x = block_count; blockIdx.x-- > 0 && !*error_message;) {
        std::memset(shared.start, 0xff, shared.end - shared.start);
        run_block();
    }
    if (*error_message) reset_threads();
    return error_message;
}
}
