// The types and functions that every generated kernel may use.
// Requires the constants THREADS and WARP.

const unsigned ALL_LANES = 0xffffffffu;

template <int N> struct KernelArgs { long long at[N]; };

// Marks `address` as global memory, so that loads can be reordered across shared memory stores.
template <typename T> __device__ __forceinline__ T* as_global(long long address) {
    return (T*)__cvta_global_to_generic(address);
}

template <typename T, int N> struct alignas(N * sizeof(T)) Vector { T at[N]; };

// Copying as 32-bit words prevents the compiler from scalarizing a vector access.
template <int BYTES> struct Bits { typedef Vector<unsigned, BYTES / 4> Type; };
template <> struct Bits<2> { typedef unsigned short Type; };

template <int N, typename T> __device__ __forceinline__ Vector<T, N> load_vector(const T* source) {
    const auto bits = *(const typename Bits<N * sizeof(T)>::Type*)source;
    Vector<T, N> lanes;
    memcpy(&lanes, &bits, sizeof bits);
    return lanes;
}

template <int N, typename T>
__device__ __forceinline__ void store_vector(T* destination, Vector<T, N> lanes) {
    typename Bits<N * sizeof(T)>::Type bits;
    memcpy(&bits, &lanes, sizeof bits);
    *(decltype(bits)*)destination = bits;
}

// Half-precision types support only storage and conversion, with round-to-nearest-even.
#ifndef ON_HOST
__device__ inline unsigned short float_to_half_bits(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
__device__ inline float half_bits_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
#endif

struct Half {
    unsigned short bits;
    Half() = default;
    __device__ Half(float x) : bits(float_to_half_bits(x)) {}
    __device__ operator float() const { return half_bits_to_float(bits); }
};

struct BFloat {
    unsigned short bits;
    BFloat() = default;
    __device__ BFloat(float x) {
#if __CUDA_ARCH__ >= 800
        unsigned packed;
        asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(packed) : "f"(x));
        bits = packed;
#else
        const unsigned float_bits = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (float_bits + 0x7fff + (float_bits >> 16 & 1)) >> 16;
#endif
    }
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// After a bounds check fails, kernels skip input mutations until the host clears `failed_call`.
struct Status { unsigned long long failed_call; volatile long long* host_report; };

__device__ inline void set_error_flag(
    long long address, long long call_id, long long check_id, long long value) {
    Status* status = (Status*)address;
    if (atomicCAS(&status->failed_call, 0ull, (unsigned long long)call_id) == 0) {
        status->host_report[1] = check_id;
        status->host_report[2] = value;
        status->host_report[0] = call_id;
    }
}

__device__ inline bool can_mutate_inputs(long long address) {
    return ((volatile Status*)address)->failed_call == 0;
}

// All-reduces `value` among GROUP_SIZE threads that are STRIDE apart, in a deterministic order.
// Every thread of the block must call it.
template <unsigned GROUP_SIZE, unsigned STRIDE, typename T, typename ReduceOp>
__device__ __forceinline__ T group_reduce(T value, long long* shared_memory, ReduceOp reduce_op) {
    #pragma unroll
    for (unsigned distance = STRIDE;
         distance < WARP && distance < GROUP_SIZE * STRIDE; distance *= 2) {
        const T other = (T)__shfl_xor_sync(ALL_LANES, +value, distance);
        value = threadIdx.x & distance ? reduce_op(other, value) : reduce_op(value, other);
    }
    if (GROUP_SIZE > 1 && GROUP_SIZE * STRIDE > WARP) {
        const unsigned distance = STRIDE > WARP ? STRIDE : WARP;
        const unsigned span = GROUP_SIZE * STRIDE;
        T* values = (T*)shared_memory;
        values[threadIdx.x] = value;
        __syncthreads();
        const unsigned first = threadIdx.x / span * span + threadIdx.x % distance;
        value = values[first];
        #pragma unroll
        for (unsigned i = distance; i < span; i += distance)
            value = reduce_op(value, values[first + i]);
        __syncthreads();
    }
    return value;
}

// Scatter outputs are zero-initialized, so a zero changes neither a sum nor a maximum.
template <typename T> __device__ void atomic_add(T* address, T x) {
    if (x != 0) atomicAdd(address, x);
}
template <typename T> __device__ void atomic_maximum(T* address, T x) {
    if (x > 0) atomicMax(address, x);
}
__device__ inline void atomic_add(long long* address, long long x) {
    atomic_add((unsigned long long*)address, (unsigned long long)x);
}
