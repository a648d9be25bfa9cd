// Attention for one new token of each sequence, over a paged cache of TYPE whose heads are WIDTH wide.
//
// A team of warps takes neighbouring heads of the cache, one each, because HBM is quickest on whole pages. A tile is 16
// tokens of a team's heads. All tiles are numbered through, and every team streams an equal run of them, however the
// lengths differ. The queries that share a head are the 8 columns of its products.
//
// A unit is one run for each team of a block. The runs follow from `num_units`, so the grid never changes a result.
#include "cotenant/tenants/replacements/common.cuh"

constexpr u32 kWarps = 8, kStages = 3, kTokens = 16, kMaxBatch = 1024;
constexpr u32 kRowBytes = 2 * WIDTH, kChunks = kRowBytes / 16, kHalfBytes = kTokens * kRowBytes, kSteps = WIDTH / 16;
constexpr bool kIsFloat16 = TYPE == float16;

// The first words of both kernels' arguments in adapters/attention.py. Strides are in bytes.
struct Cache {
    u8 *keys, *values;
    u64 page_stride;
    u32 token_stride, head_stride, page_tokens, heads;
};

struct Decoding {
    Cache cache;
    const u8* queries;
    u32* out;
    const int *starts, *lengths, *table;  // a sequence has the query at its start, unless the next starts there too
    float4* partials;
    u32 num_units, batch, group, query_stride, table_stride;
    u32 is_settled;  // no kernel that may still be running writes more than the queries and the newest tokens
    float scale;     // for powers of 2

    __device__ u32 team_size() const { return min(cache.heads & -cache.heads, kWarps); }
    __device__ u32 teams_per_token() const { return cache.heads / team_size(); }
};

struct Shared {
    u8 tiles[kWarps][kStages][2 * kHalfBytes];
    u32 ends[kMaxBatch], lengths[kMaxBatch], starts[kMaxBatch];  // `ends` counts the tiles up to a sequence's last
    u32 most_tiles;
};

// A lane has two queries' sums, for two of every 16 places in the head.
struct Sums {
    float values[kSteps][4], top[2], weight[2];
};

__device__ inline float minus_infinity() { return __uint_as_float(0xFF800000); }

__device__ inline float power_of_2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Chunks of 16 bytes are swizzled, so that 8 rows lie in different banks.
__device__ inline u32 chunk_at(u32 row, u32 chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// sums += a @ b, where a is 16 by 16 in shared memory.
template <bool kTransposes>
__device__ inline void multiply(float (&sums)[4], u32 address, u32 b0, u32 b1) {
    u32 a[4];
#define LOAD(how)                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                          \
                 : "r"(address)                                                            \
                 : "memory")
#define MULTIPLY(types)                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
        "{%0, %1, %2, %3};"                                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kTransposes) LOAD(".trans");
    else LOAD("");
    if constexpr (kIsFloat16) MULTIPLY("f16.f16");
    else MULTIPLY("bf16.bf16");
}

class Warp {
    // Where a tile lies. `first` and `count` are of the tiles of its sequence and heads.
    struct Place {
        u32 sequence, head, first, count;
    };

    const Decoding& a;
    const Shared& shared;
    const u32 lane = threadIdx.x % 32, ring, member, worker, run, begin, end;
    u32 fetched = 0;
    u64 own_offset = 0;  // each lane looks up one of the next 32 tiles
    u32 own_tokens = 0;

    __device__ Place find(u32 tile) const {
        u32 low = 0;
        for (u32 high = a.batch - 1; low < high;) {
            const u32 middle = (low + high) / 2;
            if (shared.ends[middle] <= tile) low = middle + 1;
            else high = middle;
        }
        const u32 count = (shared.lengths[low] + kTokens - 1) / kTokens;
        const u32 first = shared.ends[low] - count * a.teams_per_token(), team = (tile - first) / count;
        return {low, team * a.team_size() + member, first + team * count, count};
    }

    template <bool kIsEarly>
    __device__ void fetch_next() {
        const Cache& cache = a.cache;
        if (const u32 tile = begin + fetched + lane; fetched % 32 == 0 && tile < end) {
            const Place place = find(tile);
            const u32 token = (tile - place.first) * kTokens;
            const u32 page = __ldcg(a.table + u64(place.sequence) * a.table_stride + token / cache.page_tokens);
            own_offset = page * cache.page_stride + token % cache.page_tokens * cache.token_stride +
                         place.head * cache.head_stride;
            own_tokens = shared.lengths[place.sequence] - token;
        }
        const u64 offset = __shfl_sync(~0u, own_offset, fetched % 32) + lane % kChunks * 16;
        const u32 tokens = __shfl_sync(~0u, own_tokens, fetched % 32),
                  stage = ring + fetched % kStages * 2 * kHalfBytes;
        // The newest token is in the last tile. The one before may be a shared prefix that is only now completed.
        if (kIsEarly && tokens <= 2 * kTokens) wait_for_the_last_kernel();
        if (begin + fetched++ < end)
#pragma unroll
            for (u32 first = 0; first < kTokens; first += 32 / kChunks) {
                const u32 row = first + lane / kChunks;
#pragma unroll
                for (u32 half = 0; half < 2; ++half)  // rows past the end become zeros
                    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                                     stage + half * kHalfBytes + chunk_at(row, lane % kChunks)),
                                 "l"((half ? cache.values : cache.keys) + offset + row * cache.token_stride),
                                 "r"(row < tokens ? 16 : 0), "l"(kEvictFirst)
                                 : "memory");
            }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ void add_tile(Sums& sums, const u32 (&query)[kSteps][2], u32 stage, u32 tokens) const {
        float halves[2][4] = {}, scores[4], kept[2];
#pragma unroll
        for (u32 step = 0; step < kSteps; ++step)
            multiply<false>(halves[step % 2], stage + chunk_at(lane % 16, 2 * step + lane / 16), query[step][0],
                            query[step][1]);
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            scores[i] = lane / 4 + i / 2 * 8 < tokens ? (halves[0][i] + halves[1][i]) * a.scale : minus_infinity();
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            float top = fmaxf(sums.top[i], fmaxf(scores[i], scores[i + 2]));
            for (u32 other = 4; other < 32; other *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, other));
            kept[i] = power_of_2(sums.top[i] - top), sums.top[i] = top;
            scores[i] = power_of_2(scores[i] - top), scores[i + 2] = power_of_2(scores[i + 2] - top);
            sums.weight[i] = sums.weight[i] * kept[i] + scores[i] + scores[i + 2];
        }
        const u32 early = transposed(pack(scores[0], scores[1], kIsFloat16));
        const u32 late = transposed(pack(scores[2], scores[3], kIsFloat16));
#pragma unroll
        for (u32 step = 0; step < kSteps; ++step) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) sums.values[step][i] *= kept[i % 2];
            const u32 address = stage + kHalfBytes + chunk_at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
            multiply<true>(sums.values[step], address, early, late);
        }
    }

    // Returns whether this warp now has the sums of all that share the place. They are added in a fixed order.
    __device__ bool gather(Sums& sums, const Place& place) const {
        const u32 first = place.first / run, last = (place.first + place.count - 1) / run;
        if (first == last) return true;
        // Only the first and the last place of a run can be shared.
        const auto part = [&](u32 sharer) {
            const u32 number = (2 * sharer + (sharer * run < place.first)) * a.team_size() + member;
            return a.partials + number * (kSteps + 1) * 32 + lane;
        };
        const bool has_queries = lane % 4 * 2 < a.group;
        if (has_queries) {
            __stcg(part(worker), {sums.top[0], sums.top[1], sums.weight[0], sums.weight[1]});
#pragma unroll
            for (u32 step = 0; step < kSteps; ++step) {
                const float* own = sums.values[step];
                __stcg(part(worker) + 32 * (step + 1), {own[0], own[1], own[2], own[3]});
            }
        }
        if (!is_last_of(last - first + 1, counters + first * a.team_size() + member)) return false;
        sums = {{}, {minus_infinity(), minus_infinity()}, {}};
        constexpr u32 kAtOnce = 2;
#pragma unroll 1
        for (u32 sharer = first; sharer <= last; sharer += kAtOnce) {
            float4 parts[kAtOnce][kSteps + 1];
#pragma unroll
            for (u32 n = 0; n < kAtOnce; ++n)
#pragma unroll
                for (u32 i = 0; i <= kSteps; ++i)
                    parts[n][i] = has_queries && sharer + n <= last ? __ldcg(part(sharer + n) + 32 * i) : float4{};
#pragma unroll
            for (u32 n = 0; n < kAtOnce; ++n)
                if (sharer + n <= last) merge(sums, parts[n]);
        }
        return true;
    }

    __device__ static void merge(Sums& sums, const float4 (&part)[kSteps + 1]) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const float own_top = i ? part[0].y : part[0].x, top = fmaxf(sums.top[i], own_top);
            const float kept = power_of_2(sums.top[i] - top), added = power_of_2(own_top - top);
            sums.top[i] = top, sums.weight[i] = sums.weight[i] * kept + (i ? part[0].w : part[0].z) * added;
#pragma unroll
            for (u32 step = 0; step < kSteps; ++step) {
                float* own = sums.values[step];
                own[i] = own[i] * kept + (i ? part[step + 1].y : part[step + 1].x) * added;
                own[i + 2] = own[i + 2] * kept + (i ? part[step + 1].w : part[step + 1].z) * added;
            }
        }
    }

    __device__ void store(const Sums& sums, const Place& place) const {
        const u64 row = (u64(shared.starts[place.sequence]) * a.cache.heads + place.head) * a.group + lane / 4;
        const float shares[] = {__fdividef(1, sums.weight[0]), __fdividef(1, sums.weight[1])};
#pragma unroll
        for (u32 eighth = 0; eighth < 2 * kSteps; ++eighth) {
            const float* own = sums.values[eighth / 2] + eighth % 2 * 2;
            const u32 pair = transposed(pack(own[0] * shares[0], own[1] * shares[1], kIsFloat16));
            if (lane / 4 < a.group) a.out[row * (WIDTH / 2) + 4 * eighth + lane % 4] = pair;
        }
    }

public:
    __device__ Warp(const Decoding& a, const Shared& shared, u32 unit, u32 warp, u32 run, u32 tiles)
        : a(a),
          shared(shared),
          ring(u32(__cvta_generic_to_shared(shared.tiles[warp]))),
          member(warp % a.team_size()),
          worker(warp / a.team_size() * a.num_units + unit),
          run(run),
          begin(min(worker * run, tiles)),
          end(min(begin + run, tiles)) {}

    // It leaves no copy in flight, so the next unit may use the ring.
    __device__ void attend() {
#pragma unroll 1
        while (fetched < kStages) fetch_next<true>();
        wait_for_the_last_kernel();
#pragma unroll 1
        for (u32 tile = begin; tile < end;) {
            const Place place = find(tile);
            const u32* row =
                reinterpret_cast<const u32*>(a.queries + u64(shared.starts[place.sequence]) * a.query_stride) +
                (place.head * a.group + lane / 4) * (WIDTH / 2) + lane % 4;
            u32 query[kSteps][2];
#pragma unroll
            for (u32 i = 0; i < 2 * kSteps; ++i) query[i / 2][i % 2] = lane / 4 < a.group ? row[4 * i] : 0;
            Sums sums{{}, {minus_infinity(), minus_infinity()}, {}};
            const u32 length = shared.lengths[place.sequence];
#pragma unroll 1
            for (; tile < min(end, place.first + place.count); ++tile) {
                asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
                __syncwarp();
                add_tile(sums, query, ring + (tile - begin) % kStages * 2 * kHalfBytes,
                         length - (tile - place.first) * kTokens);
                __syncwarp();
                fetch_next<false>();
            }
#pragma unroll
            for (float& weight : sums.weight)
                for (u32 other = 4; other < 32; other *= 2) weight += __shfl_xor_sync(~0u, weight, other);
            if (gather(sums, place)) store(sums, place);
        }
    }
};

__device__ inline void count_tiles(const Decoding& a, Shared& shared) {
#pragma unroll
    for (u32 first = 0; first < kMaxBatch; first += 32 * kWarps) {
        if (const u32 i = first + threadIdx.x; i < a.batch) {
            const int start = __ldcg(a.starts + i), next = __ldcg(a.starts + i + 1), length = __ldcg(a.lengths + i);
            shared.starts[i] = start, shared.lengths[i] = next > start ? max(length, 0) : 0;
        }
    }
    __syncthreads();
    u32 before = 0, most = 0;
    for (u32 first = 0; threadIdx.x < 32 && first < a.batch; first += 32) {
        const u32 i = first + threadIdx.x;
        u32 tiles = i < a.batch ? (shared.lengths[i] + kTokens - 1) / kTokens : 0;
        most = max(most, __reduce_max_sync(~0u, tiles));
        for (u32 back = 1; back < 32; back *= 2)
            if (const u32 other = __shfl_up_sync(~0u, tiles, back); threadIdx.x >= back) tiles += other;
        shared.ends[i] = (before + tiles) * a.teams_per_token();
        before += __shfl_sync(~0u, tiles, 31);
    }
    if (threadIdx.x == 0) shared.most_tiles = most;
    __syncthreads();
}

extern "C" __global__ void __maxnreg__(168) decode_attention(const __grid_constant__ Decoding a, const Units units) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    let_the_next_kernel_start();
    if (!a.is_settled) wait_for_the_last_kernel();
    count_tiles(a, shared);
    // Merging a part takes about as long as reading a tile, so a sequence is cut no finer than the root of its tiles.
    const u32 tiles = shared.ends[a.batch - 1], workers = kWarps / a.team_size() * a.num_units;
    const u32 run = max((tiles + workers - 1) / workers, u32(sqrtf(shared.most_tiles)) + 1);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
#pragma unroll 1
    for (u32 unit = units.first + blockIdx.x; unit < units.end; unit += gridDim.x)
        Warp(a, shared, unit, warp, run, tiles).attend();
    wait_for_the_last_kernel();  // for a block with no unit
}

struct Storing {
    Cache cache;
    const u8 *key, *value;
    const long long* slots;  // negative for padding
    u32 tokens, key_stride, value_stride;
};

// It is a single unit, which the whole grid shares.
extern "C" __global__ void __launch_bounds__(32 * kWarps) store_in_pages(const __grid_constant__ Storing a, Units) {
    constexpr u32 kAtOnce = 2;
    const Cache& cache = a.cache;
    const u32 per_token = cache.heads * kChunks, chunks = a.tokens * per_token, threads = gridDim.x * blockDim.x;
    let_the_next_kernel_start();
    wait_for_the_last_kernel();
#pragma unroll 1
    for (u32 first = blockIdx.x * blockDim.x + threadIdx.x; first < chunks; first += kAtOnce * threads) {
        uint4 keys[kAtOnce], values[kAtOnce];
        long long slots[kAtOnce];
#pragma unroll
        for (u32 n = 0; n < kAtOnce; ++n) {
            const u32 index = min(first + n * threads, chunks - 1), token = index / per_token,
                      byte = index % per_token * 16;
            slots[n] = __ldcg(a.slots + token);
            keys[n] = __ldcg(reinterpret_cast<const uint4*>(a.key + u64(token) * a.key_stride + byte));
            values[n] = __ldcg(reinterpret_cast<const uint4*>(a.value + u64(token) * a.value_stride + byte));
        }
#pragma unroll
        for (u32 n = 0; n < kAtOnce; ++n) {
            const u32 index = first + n * threads, chunk = index % per_token, slot = u32(slots[n]);
            if (index >= chunks || slots[n] < 0) continue;
            const u64 offset = slot / cache.page_tokens * cache.page_stride +
                               slot % cache.page_tokens * cache.token_stride + chunk / kChunks * cache.head_stride +
                               chunk % kChunks * 16;
            *reinterpret_cast<uint4*>(cache.keys + offset) = keys[n];
            *reinterpret_cast<uint4*>(cache.values + offset) = values[n];
        }
    }
}
