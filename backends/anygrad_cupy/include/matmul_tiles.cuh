// The matmul of one output tile by one thread block. Requires the constant THREADS.

struct alignas(16) Float4 { float at[4]; };

// EXTENT rows or columns of an operand by K_BLOCK elements of K, staged in registers.
template <unsigned EXTENT, unsigned K_BLOCK, bool IS_K_MAJOR> struct OperandBlock {
    static constexpr unsigned COUNT = (EXTENT * K_BLOCK + THREADS - 1) / THREADS;
    static constexpr unsigned PITCH = EXTENT + 4;
    float registers[COUNT];

    // Adjacent threads load adjacent addresses, and store to different shared memory banks.
    template <typename Visitor> __device__ __forceinline__ void for_each(Visitor visit) {
        #pragma unroll
        for (unsigned i = 0; i < COUNT; ++i) {
            const unsigned k_width = IS_K_MAJOR ? 8 : 1, group_count = THREADS / k_width;
            const unsigned group = threadIdx.x % THREADS / k_width;
            const unsigned index = group % EXTENT + i * group_count % EXTENT;
            const unsigned k =
                (group / EXTENT + i * group_count / EXTENT) * k_width + threadIdx.x % k_width;
            if (EXTENT * K_BLOCK >= THREADS || k < K_BLOCK) visit(registers[i], index, k);
        }
    }
    template <unsigned K_SIZE, typename Loader>
    __device__ __forceinline__ void fetch(unsigned start, Loader load) {
        for_each([&](float& x, unsigned index, unsigned k) {
            x = K_SIZE % K_BLOCK == 0 || start + k < K_SIZE ? load(index, start + k) : 0.0f;
        });
    }
    __device__ __forceinline__ void store(float* shared) {
        for_each([&](float& x, unsigned index, unsigned k) { shared[k * PITCH + index] = x; });
    }
};

// Each thread holds 4 x 4 accumulators. A small tile splits K among K_SPLITS thread groups.
template <unsigned HEIGHT, unsigned WIDTH, unsigned K_BLOCK> struct Tile {
    static constexpr unsigned AREA = HEIGHT * WIDTH, K_SPLITS = THREADS * 16 / AREA;
    float* shared;

    // Every thread of the block must call it.
    template <unsigned K_SIZE, bool ARE_ROWS_K_MAJOR, bool ARE_COLUMNS_K_MAJOR,
              typename RowLoader, typename ColumnLoader>
    __device__ __forceinline__ void multiply(RowLoader load_row, ColumnLoader load_column) const {
        OperandBlock<HEIGHT, K_BLOCK, ARE_ROWS_K_MAJOR> rows;
        OperandBlock<WIDTH, K_BLOCK, ARE_COLUMNS_K_MAJOR> columns;
        float *const lhs = shared, *const rhs = shared + K_BLOCK * rows.PITCH;
        const unsigned column = threadIdx.x * 4 % WIDTH, row = threadIdx.x * 4 / WIDTH * 4 % HEIGHT;
        const unsigned split = threadIdx.x * 16 / AREA;
        Float4 accumulators[4] = {}, chunk_sums[4] = {};
        // A large K is accumulated in chunks, to limit rounding error.
        constexpr unsigned CHUNK_SIZE = 512 * K_SPLITS;
        constexpr bool IS_CHUNKED = K_SIZE > 8 * CHUNK_SIZE;
        #pragma unroll 1
        for (unsigned start = 0;; start += K_BLOCK) {
            if (start < K_SIZE) {  // These loads overlap with multiplying the previous K block.
                rows.template fetch<K_SIZE>(start, load_row);
                columns.template fetch<K_SIZE>(start, load_column);
            }
            if (start) {
                #pragma unroll 8
                for (unsigned k = 0; k < K_BLOCK; k += K_SPLITS) {
                    const Float4 a = *(Float4*)(lhs + (k + split) * rows.PITCH + row);
                    const Float4 b = *(Float4*)(rhs + (k + split) * columns.PITCH + column);
                    #pragma unroll
                    for (unsigned i = 0; i < 16; ++i) {
                        float& sum = accumulators[i / 4].at[i % 4];
                        sum = fmaf(a.at[i / 4], b.at[i % 4], sum);
                    }
                }
            }
            if (IS_CHUNKED && (start % CHUNK_SIZE == 0 || start >= K_SIZE)) {
                #pragma unroll
                for (unsigned i = 0; i < 16; ++i) {
                    chunk_sums[i / 4].at[i % 4] += accumulators[i / 4].at[i % 4];
                    accumulators[i / 4].at[i % 4] = 0;
                }
            }
            __syncthreads();
            if (start >= K_SIZE) break;
            rows.store(lhs);
            columns.store(rhs);
            __syncthreads();
        }
        #pragma unroll
        for (unsigned i = 0; i < 4; ++i)
            *(Float4*)(shared + split * AREA + (row + i) * WIDTH + column)
                = IS_CHUNKED ? chunk_sums[i] : accumulators[i];
        __syncthreads();
    }

    __device__ __forceinline__ float total(unsigned flat_index) const {
        float sum = shared[flat_index];
        #pragma unroll 8
        for (unsigned split = 1; split < K_SPLITS; ++split)
            sum += shared[split * AREA + flat_index];
        return sum;
    }
};
