// Emulates compute-sanitizer. Under -fsanitize=thread, g++ calls these hooks at each access.
#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

// Accesses of one kind to one element. A field is MULTIPLE if unordered accesses differ in it.
struct Accesses {
    unsigned block, generation, warp_generation;  // Blocks are numbered from 1.
    unsigned short warp, thread;
};
struct ShadowCell { Accesses reads, writes, atomics; unsigned reading_block; };
struct Extent { char *start, *end; long element_size; };
struct Region : Extent { std::shared_ptr<ShadowCell[]> cells; };
const unsigned MULTIPLE = ~0u;

static std::vector<Region> regions;  // Sorted by address, with shared memory last.
static std::vector<std::pair<ShadowCell*, Accesses>> pending_loads[THREADS];

static void register_regions(const Extent* extents, Extent shared) {
    regions.clear();
    for (; extents->start; ++extents) regions.push_back({*extents});
    regions.push_back({shared});
    for (Region& x : regions) {
        const long cell_count = (x.end - x.start) / x.element_size + 1;
        x.cells.reset((ShadowCell*)calloc(cell_count, sizeof(ShadowCell)), free);
    }
}

static void check_for_race(const Accesses& earlier, const Accesses& current, bool is_shared) {
    if (!earlier.block || (is_shared && earlier.block != current.block)) return;
    if (earlier.block != current.block) report_error("a race between blocks");
    if (earlier.generation != current.generation) return;
    const bool is_unordered =
        earlier.warp != current.warp || earlier.warp_generation == current.warp_generation;
    if (is_unordered && earlier.thread != current.thread)
        report_error(is_shared ? "a race in shared memory"
                               : "a race within a block in global memory");
}

static void record_access(
    ShadowCell& cell, Accesses ShadowCell::* kind, const Accesses& current, bool is_shared) {
    for (auto other : {&ShadowCell::reads, &ShadowCell::writes, &ShadowCell::atomics})
        if (other != kind || kind == &ShadowCell::writes)
            check_for_race(cell.*other, current, is_shared);
    Accesses& merged = cell.*kind;
    if (merged.block && !is_shared && merged.block != current.block) merged.block = MULTIPLE;
    else if (merged.block != current.block || merged.generation != current.generation)
        merged = current;
    else if (merged.warp != current.warp) merged.warp = merged.thread = MULTIPLE;
    else if (merged.warp_generation != current.warp_generation) merged = current;
    else if (merged.thread != current.thread) merged.thread = MULTIPLE;
}

// Excess threads repeat another thread's loads and discard them. So within a block, a global load
// can race only if its thread then stores, with no __syncthreads in between.
static void clear_pending_loads() { pending_loads[threadIdx.x].clear(); }

[[gnu::always_inline]]
inline void check_access(char* address, long size, long alignment, Accesses ShadowCell::* kind) {
    if ((unsigned long)address & (alignment - 1)) report_error("a misaligned access");
    if (address >= stacks[threadIdx.x] && address < stacks[threadIdx.x] + STACK_BYTES) return;
    Region *region = &regions.back(), *first = regions.data();
    const bool is_shared = address >= region->start && address < region->end;
    if (!is_shared)
        region = std::partition_point(first, region, [&](auto& x) { return x.end <= address; });
    if (address < region->start || address + size > region->end)
        report_error("an access out of bounds");
    const unsigned thread = threadIdx.x, warp = thread / WARP, block = blockIdx.x + 1;
    const Accesses current{
        block, block_barrier.generation, warp_barriers[warp].generation, warp, thread};
    if (kind != &ShadowCell::reads) {
        for (auto& [cell, load] : pending_loads[thread])
            record_access(*cell, &ShadowCell::reads, load, false);
        clear_pending_loads();
    }
    const long offset = address - region->start, shift = __builtin_ctzl(region->element_size);
    for (long i = offset >> shift; i <= (offset + size - 1) >> shift; ++i) {
        ShadowCell& cell = region->cells[i];
        if (is_shared) record_access(cell, kind, current, true);
        else if (kind != &ShadowCell::reads) {
            if (cell.reading_block && cell.reading_block != block)
                report_error("a race between blocks");
            record_access(cell, kind, current, false);
        } else {
            for (const Accesses& x : {cell.writes, cell.atomics})
                if (x.block && x.block != block) report_error("a race between blocks");
            if (cell.reading_block != block)
                cell.reading_block = cell.reading_block ? MULTIPLE : block;
            pending_loads[thread].push_back({&cell, current});
        }
    }
}

#define HOOKS(size)                                             \
    void __tsan_read##size(char* address) {                     \
        check_access(address, size, size, &ShadowCell::reads);  \
    }                                                           \
    void __tsan_write##size(char* address) {                    \
        check_access(address, size, size, &ShadowCell::writes); \
    }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char* address, long size) {
    check_access(address, size, 1, &ShadowCell::reads);
}
void __tsan_write_range(char* address, long size) {
    check_access(address, size, 1, &ShadowCell::writes);
}
void __tsan_init() {}
void __ubsan_handle_out_of_bounds() { report_error("an index out of an array's bounds"); }
void check_atomic_access(char* address, long size) {
    check_access(address, size, size, &ShadowCell::atomics);
}
}
