// The subset of CUDA needed to run generated kernels on the coroutines of host_threads.cpp.
#include <math.h>

#define ON_HOST
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define alignas(bytes) __attribute__((aligned(bytes)))  // This form may follow `static`.
#define __shared__ static  // Kernels have no other variables, so shared memory is their whole .bss.
#define memcpy __builtin_memcpy
#define UNINSTRUMENTED [[gnu::no_sanitize_thread]]

struct Index { unsigned x; };
struct Extent { char *start, *end; long element_size; };
extern const Index threadIdx, blockIdx;
extern "C" {
extern char __bss_start[] [[gnu::visibility("hidden")]], _end[] [[gnu::visibility("hidden")]];
void __syncthreads(), __syncwarp(), check_atomic_access(void* address, long size);
void exchange_in_warp(long long value, long long* results);
const char* run_grid(
    void (*)(const long long*), unsigned, const long long*, const Extent*, Extent);
}

template <typename KernelArgs> UNINSTRUMENTED
void call_kernel(void (*kernel)(KernelArgs), const long long* args) {
    kernel(*(const KernelArgs*)args);
}

#define LAUNCHER(kernel)                                                            \
    extern "C" UNINSTRUMENTED auto launch_##kernel(                                 \
        unsigned block_count, long long* args, Extent* extents) {                   \
        const auto body = [](const long long* args) { call_kernel(kernel, args); }; \
        return run_grid(body, block_count, args, extents, {__bss_start, _end, 1});  \
    }

template <typename T> UNINSTRUMENTED T __shfl_sync(unsigned, T value, int lane) {
    long long bits = 0, results[32];
    __builtin_memcpy(&bits, &value, sizeof value);
    exchange_in_warp(bits, results);
    __builtin_memcpy(&value, results + lane % 32u, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ lane_mask);
}

UNINSTRUMENTED inline unsigned __ballot_sync(unsigned, bool vote) {
    long long votes[32];
    exchange_in_warp(vote, votes);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
    return bits;
}

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline void* __cvta_global_to_generic(long long address) { return (void*)address; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
template <typename To, typename From> To bit_cast(From x) {
    To value;
    __builtin_memcpy(&value, &x, sizeof value);
    return value;
}
inline double __longlong_as_double(long long bits) { return bit_cast<double>(bits); }
inline unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline unsigned short float_to_half_bits(float x) { return bit_cast<unsigned short>((_Float16)x); }
inline float half_bits_to_float(unsigned short bits) { return bit_cast<_Float16>(bits); }

template <typename T> UNINSTRUMENTED T read_atomically(T* address) {
    check_atomic_access(address, sizeof(T));
    return *address;
}
template <typename T> UNINSTRUMENTED T atomicAdd(T* address, T x) {
    const T old = read_atomically(address);
    *address = old + x;
    return old;
}
template <typename T> UNINSTRUMENTED void atomicMax(T* address, T x) {
    if (x > read_atomically(address)) *address = x;
}
template <typename T> UNINSTRUMENTED T atomicCAS(T* address, T expected, T x) {
    const T old = read_atomically(address);
    if (old == expected) *address = x;
    return old;
}
