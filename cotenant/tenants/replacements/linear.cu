// y = (x @ w.T) * x_scale * w_scale + bias, on Hopper. TYPE is that of x and w. A block has ROWS rows of x, and a
// cluster of CLUSTER blocks shares its tile of w. The shim launches one block on each SM of the partition.
//
// One thread loads and two warpgroups multiply, so a gate costs the products nothing until a hold begins.
#include "cotenant/tenants/replacements/hopper.cuh"
#include "cotenant/tenants/replacements/shares.cuh"

constexpr u32 kWarps = 8;  // that multiply
constexpr u32 kStepBytes = 128, kBoxRows = 64, kBoxBytes = kBoxRows * kStepBytes;
constexpr u32 kRingBytes = 200 << 10, kMaxStages = 12;
constexpr u32 kBand = 16 / CLUSTER;  // tiles go in bands of so many rows of them, which L2 holds

// `ARGUMENTS` in adapters/linear.py.
struct Arguments {
    TensorMap x, w;
    unsigned short* y;
    const unsigned short* bias;
    const float *x_scale, *w_scale;
    float4* partials;
    u32 m, n, tile_columns;
    u32 x_scale_step, w_scale_step;  // 0 when one value serves all
    u32 is_float16;                  // y and the bias; or else bfloat16
    u32 is_w_constant;               // no kernel that may still be running writes it
    Shares shares;
};

__device__ inline float unpack(unsigned short bits, bool is_float16) {
    float value = __uint_as_float(u32(bits) << 16);
    if (is_float16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Word i of lane j becomes word j of lane i, within each four lanes.
__device__ inline uint4 transposed(u32 (&words)[4]) {
#pragma unroll
    for (u32 bit = 1; bit <= 2; bit *= 2) {
        const bool is_upper = threadIdx.x & bit;
#pragma unroll
        for (u32 low = 0; low < 4; ++low) {
            if (low & bit) continue;
            const u32 other = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low | bit], bit);
            words[low] = is_upper ? other : words[low], words[low | bit] = is_upper ? words[low | bit] : other;
        }
    }
    return {words[0], words[1], words[2], words[3]};
}

template <u32 kColumns>
class Block {
    static constexpr u32 kStageBytes = (ROWS + kColumns) * kStepBytes, kStages = kRingBytes / kStageBytes;
    // The warpgroups divide the rows if there are enough, and else the columns.
    static constexpr u32 kOwnColumns = ROWS == 64 ? kColumns / 2 : kColumns, kSums = kOwnColumns / 2;
    // Products may overlap the next step's, unless the ring is too short to spare the stage.
    static constexpr int kLag = CLUSTER == 1;
    static_assert(kStages <= kMaxStages);

    const Arguments& a;
    const Units& units;
    const u32 ring, rank = blockIdx.x % CLUSTER;
    const u32 row_tiles = (a.m - 1) / (ROWS * CLUSTER) + 1, column_tiles = (a.n - 1) / kColumns + 1;
    Waiter waiter;
    u32 stage = 0, parity = 0;

    __device__ u32 full(u32 which) const { return ring + kRingBytes + 16 * which; }
    __device__ u32 empty(u32 which) const { return full(which) + 8; }

    __device__ void advance() {
        if (++stage == kStages) stage = 0, parity ^= 1;
    }

    template <class Visit>
    __device__ void each_segment(Visit visit) const {
        a.shares.each(units.first + blockIdx.x / CLUSTER, units.end, gridDim.x / CLUSTER, visit);
    }

    // This block's first row and column of a tile.
    __device__ uint2 corner(u32 tile) const {
        if (CLUSTER == 1 && row_tiles == 1) return {0, tile * kColumns};
        const u32 band = tile / (kBand * column_tiles) * kBand, within = tile % (kBand * column_tiles);
        const u32 height = min(row_tiles - band, kBand);
        return {((band + within % height) * CLUSTER + rank) * ROWS, within / height * kColumns};
    }

    __device__ void load_weights(u32 to, u32 step, u32 column) const {
        constexpr u32 kBoxes = kColumns / kBoxRows / CLUSTER;
        const u64 policy = row_tiles == 1 ? kEvictFirst : kEvictNormally;
        expect_bytes(full(to), kStageBytes);
#pragma unroll
        for (u32 own = 0; own < kBoxes; ++own) {
            const u32 box = rank * kBoxes + own,
                      address = ring + to * kStageBytes + ROWS * kStepBytes + box * kBoxBytes;
            load_box<CLUSTER>(address, a.w, step * kStepBytes, column + box * kBoxRows, full(to), policy);
        }
    }

    // While the last kernel ends, HBM is idle. Returns how many stages have their weights; others go only as far as L2.
    __device__ u32 load_early() const {
        u32 count = 0;
        each_segment([&](Segment segment) {
            const u32 column = corner(segment.tile).y;
#pragma unroll 1
            for (u32 step = segment.begin; step < segment.end && count < kStages; ++step, ++count) {
                if (a.is_w_constant) {
                    load_weights(count, step, column);
                    continue;
                }
#pragma unroll
                for (u32 row = 0; row < kColumns; row += kBoxRows) prefetch_box(a.w, step * kStepBytes, column + row);
            }
            return count < kStages;
        });
        return a.is_w_constant ? count : 0;
    }

    __device__ void produce() {
        prefetch_map(a.x), prefetch_map(a.w);
        u32 early = CLUSTER == 1 ? load_early() : 0;
        wait_for_the_last_kernel();
        each_segment([&](Segment segment) {
            const uint2 first = corner(segment.tile);
#pragma unroll 1
            for (u32 step = segment.begin; step < segment.end; ++step, advance()) {
                if (early) --early;
                else waiter.wait(empty(stage), parity ^ 1), load_weights(stage, step, first.y);
                load_box<1>(ring + stage * kStageBytes, a.x, step * kStepBytes, first.x, full(stage), kEvictNormally);
            }
            return !waiter.has_given_up;
        });
        // The other block arrives on these barriers, so this one must outlast that.
        if constexpr (CLUSTER > 1)
            for (u32 left = kStages; left; --left, advance()) waiter.wait(empty(stage), parity ^ 1);
    }

    __device__ void release(u32 which) const {
        const u32 lane = threadIdx.x % 32;
        if (CLUSTER == 1 && lane == 0) arrive(empty(which));
        if (CLUSTER > 1 && lane < CLUSTER) arrive(empty(which), lane);
    }

    __device__ void accumulate(float (&sums)[kSums], u32 num_steps, u32 group) {
        const u64 x = operand(ring + (ROWS == 64 ? 0 : group * kBoxBytes));
        const u64 w = operand(ring + (ROWS + (ROWS == 64 ? group * kOwnColumns : 0)) * kStepBytes);
        u32 step = 0, last = 0;
        settle(sums);
#pragma unroll 1
        do {
            waiter.wait(full(stage), parity);
            begin_products();
#pragma unroll
            for (u32 byte = 0; byte < kStepBytes; byte += 32) {
                const u32 offset = (stage * kStageBytes + byte) >> 4;
                multiply<TYPE>(sums, x + offset, w + offset, step || byte);
            }
            commit_products();
            wait_for_products<kLag>();
            if (!kLag) release(stage);
            else if (step) release(last);
            last = stage;
            advance();
        } while (++step < num_steps);
        if (kLag) wait_for_products<0>(), release(last);
        settle(sums);
    }

    // Returns whether this warp now has the sums of all that share the tile. They are added in a fixed order.
    __device__ bool gather(float (&sums)[kSums], u32 unit, u32 tile, u32 warp) const {
        const Shares& shares = a.shares;
        const u32 first = shares.owner(tile * shares.steps), last = shares.owner((tile + 1) * shares.steps - 1);
        const auto part = [&](u32 sharer) {
            const u32 place = (shares.place(sharer, tile) * CLUSTER + rank) * kWarps + warp;
            return a.partials + place * (8 * kSums) + threadIdx.x % 32;
        };
        float4* own = part(unit);
#pragma unroll
        for (u32 i = 0; i < kSums; i += 4) __stcg(own + 8 * i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        if (!is_last_of(last - first + 1, counters + (tile * CLUSTER + rank) * kWarps + warp)) return false;
        const bool keeps_own = unit - first < 2;  // the first two may be added in either order
#pragma unroll
        for (float& sum : sums) sum = keeps_own ? sum : 0;
#pragma unroll 1
        for (u32 sharer = first; sharer <= last; ++sharer) {
            if (keeps_own && sharer == unit) continue;
            const float4* other = part(sharer);
#pragma unroll
            for (u32 i = 0; i < kSums; i += 4) {
                const float4 four = __ldcg(other + 8 * i);
                sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
            }
        }
        return true;
    }

    // A thread has two rows, 8 apart, and two columns of every 8.
    __device__ void store(float (&sums)[kSums], u32 row, u32 first_column) const {
        const u32 quad = threadIdx.x % 4;
        const bool is_float16 = TYPE == float16 || (TYPE != bfloat16 && a.is_float16);
        const auto column = [&](u32 i) { return min(first_column + i / 4 * 8 + 2 * quad, a.n - 2) + i % 2; };
        if constexpr (TYPE == float8_e4m3fn) {
            const float common = a.w_scale_step ? 1 : __ldcg(a.w_scale);
            const auto row_scale = [&](u32 own) { return __ldcg(a.x_scale + min(own, a.m - 1) * a.x_scale_step); };
            const float scales[] = {common * row_scale(row), common * row_scale(row + 8)};
            if (a.w_scale_step)
#pragma unroll
                for (u32 i = 0; i < kSums; ++i) sums[i] *= a.w_scale[column(i)];
#pragma unroll
            for (u32 i = 0; i < kSums; ++i) sums[i] *= scales[i / 2 % 2];
        }
        if (a.bias)
#pragma unroll
            for (u32 i = 0; i < kSums; ++i) sums[i] += unpack(a.bias[column(i)], is_float16);
        const u32 poison = waiter.has_given_up ? ~0u : 0;  // two NaNs
#pragma unroll
        for (u32 lower = 0; lower < 2; ++lower) {
            const u32 own_row = row + 8 * lower, own_column = first_column + 8 * quad;
            uint4* out = reinterpret_cast<uint4*>(a.y + u64(own_row) * a.n + own_column);
#pragma unroll
            for (u32 i = 2 * lower; i < kSums; i += 16) {
                u32 words[4];
#pragma unroll
                for (u32 j = 0; j < 4; ++j) words[j] = pack(sums[i + 4 * j], sums[i + 4 * j + 1], is_float16) | poison;
                const uint4 eight = transposed(words);
                if (own_row < a.m && own_column + i / 16 * 32 < a.n) out[i / 16 * 4] = eight;
            }
        }
    }

    __device__ void consume(u32 warp) {
        float sums[kSums] = {};
        wait_for_the_last_kernel();  // even with no unit: see `fenced` in adapters/linear.py
        each_segment([&](Segment segment) {
            accumulate(sums, segment.end - segment.begin, warp / 4);
            const uint2 first = corner(segment.tile);
            const u32 row = first.x + 16 * (ROWS == 64 ? warp % 4 : warp);
            const bool is_whole = segment.end - segment.begin == a.shares.steps;
            if (row < a.m && (is_whole || gather(sums, segment.unit, segment.tile, warp)))
                store(sums, row + threadIdx.x % 32 / 4, first.y + (ROWS == 64 ? warp / 4 * kOwnColumns : 0));
            return true;
        });
    }

public:
    __device__ Block(const Arguments& a, const Units& units, u32 ring) : a(a), units(units), ring(ring) {}

    __device__ void run() {
        if (threadIdx.x < kStages)
            init_barrier(full(threadIdx.x), 1), init_barrier(empty(threadIdx.x), kWarps * CLUSTER);
        if constexpr (CLUSTER > 1) sync_cluster();
        else __syncthreads();
        const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        if (warp < kWarps) consume(warp);
        else if (is_elected()) produce();
    }
};

// With few registers, a block can start beside the small kernel that comes before it.
extern "C" __global__ void __maxnreg__(ROWS == 64 ? 104 : 168)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER)
#endif
        NAME(const __grid_constant__ Arguments a, const __grid_constant__ Units units) {
    extern __shared__ u8 memory[];
    let_the_next_kernel_start();
    const u32 ring = (u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u;
    if (a.tile_columns == 256) Block<256>(a, units, ring).run();
    if (a.tile_columns == 128) Block<128>(a, units, ring).run();
    if constexpr (CLUSTER == 1)
        if (a.tile_columns == 64) Block<64>(a, units, ring).run();
}
