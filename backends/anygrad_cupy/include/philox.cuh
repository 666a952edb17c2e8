// The Philox generator, for eager and generated kernels. headers.py defines the PHILOX_ macros.

struct Philox { unsigned long long a, b, c, d; };

__device__ inline Philox philox(unsigned long long key, unsigned long long counter) {
    Philox x = {counter + 1, 0, 0, 0};
    unsigned long long key1 = 0;
    #pragma unroll
    for (int round_index = 0; round_index < PHILOX_ROUND_COUNT; ++round_index) {
        x = {__umul64hi(x.c, PHILOX_MULTIPLIER_1) ^ x.b ^ key, x.c * PHILOX_MULTIPLIER_1,
             __umul64hi(x.a, PHILOX_MULTIPLIER_0) ^ x.d ^ key1, x.a * PHILOX_MULTIPLIER_0};
        key += PHILOX_KEY_INCREMENT_0;
        key1 += PHILOX_KEY_INCREMENT_1;
    }
    return x;
}

// One Philox output block yields eight floats or four doubles.
template <typename T> __device__ T to_uniform(Philox x, int index) {
    const int word_index = index * sizeof(T) / 8;
    const unsigned long long word =
        word_index == 0 ? x.a : word_index == 1 ? x.b : word_index == 2 ? x.c : x.d;
    if (sizeof(T) == 8) return T((word >> 11) * 0x1p-53);
    return T((unsigned(word >> (index % 2 * 32)) >> 8) * 0x1p-24f);
}
