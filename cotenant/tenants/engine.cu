// A linear layer in half precision for a batch of 16: y = relu(x W^T + b).
// At this batch the work is streaming W from HBM, so W goes straight into the tensor cores' registers.
// It is stored in the order in which it is read: [outputs / 32][inputs / 32][32 outputs][32 inputs].
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int kWarps = 8;
constexpr int kTiles = 4;     // of 8 outputs each, a block
constexpr int kSteps = 4;     // of 32 inputs each, a warp in one iteration
constexpr int kParts = 2;

__device__ inline u16 to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

__device__ inline float to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// Each weight is used once, so it must not push x out of L1.
__device__ inline uint4 load_once(const uint4* address) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
    return v;
}

__device__ inline void mma(float (&sum)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// `width` is the number of inputs and of outputs: a multiple of 2048. The grid has kParts blocks for every 32
// outputs, each with a part of the inputs, because small blocks keep any number of SMs busy to the end.
// `partials` holds [block][16][32] sums, and `arrivals` a counter for every 32 outputs, zero between launches.
extern "C" __global__ void __launch_bounds__(32 * kWarps, 2)
    linear(const uint4* __restrict__ x, const uint4* __restrict__ weights, const u16* __restrict__ bias,
           u16* __restrict__ y, u32 width, float* partials, u32* arrivals) {
    __shared__ float by_warp[kWarps][16][8 * kTiles + 1];
    __shared__ bool is_last;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4, column = lane % 4;
    const u32 group = blockIdx.x / kParts, stride = width / 8, steps = width / 32 / kParts;
    weights += u64(blockIdx.x) * steps * kTiles * 32 + lane;
    x += row * stride + blockIdx.x % kParts * steps * 4 + column;

    // A lane's 8 inputs are adjacent, which is not the instruction's order; but x and W agree on it.
    float sums[kTiles][4] = {};
#pragma unroll 1
    for (u32 step = warp * kSteps; step < steps; step += kWarps * kSteps) {
        uint4 w[kSteps][kTiles];
#pragma unroll
        for (int s = 0; s < kSteps; ++s)
#pragma unroll
            for (int tile = 0; tile < kTiles; ++tile) w[s][tile] = load_once(weights + step * kTiles * 32 + (s * kTiles + tile) * 32);
#pragma unroll
        for (int s = 0; s < kSteps; ++s) {
            const uint4 top = (x + 4 * step)[4 * s], bottom = (x + 8 * stride + 4 * step)[4 * s];
#pragma unroll
            for (int tile = 0; tile < kTiles; ++tile) {
                mma(sums[tile], top.x, bottom.x, top.y, bottom.y, w[s][tile].x, w[s][tile].y);
                mma(sums[tile], top.z, bottom.z, top.w, bottom.w, w[s][tile].z, w[s][tile].w);
            }
        }
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
        for (int i = 0; i < 4; ++i) by_warp[warp][row + 8 * (i / 2)][8 * tile + 2 * column + i % 2] = sums[tile][i];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 16 / kWarps; ++n) {
        float sum = 0;
#pragma unroll
        for (int other = 0; other < kWarps; ++other) sum += by_warp[other][warp + n * kWarps][lane];
        partials[(blockIdx.x * 16 + warp + n * kWarps) * 32 + lane] = sum;
    }

    // The last part to arrive adds them all in a fixed order, so the result is the same on any SMs.
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(arrivals + group, kParts - 1) == kParts - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
#pragma unroll
    for (int n = 0; n < 16 / kWarps; ++n) {
        const u32 sample = warp + n * kWarps;
        float sum = to_float(bias[32 * group + lane]);
#pragma unroll
        for (int part = 0; part < kParts; ++part) sum += __ldcg(partials + ((group * kParts + part) * 16 + sample) * 32 + lane);
        y[sample * width + 32 * group + lane] = to_half(fmaxf(sum, 0));
    }
}

// Seeded values, uniform within +-limit.
extern "C" __global__ void randomise(u16* values, u64 count, u64 seed, float limit) {
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += u64(gridDim.x) * blockDim.x) {
        u64 bits = (i + (seed << 40)) * 0x9E3779B97F4A7C15;  // SplitMix64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        values[i] = to_half(limit * (float(u32(bits >> 40)) / (1 << 23) - 1));
    }
}
