// Keeps the FP32 units busy and leaves memory alone: the neighbour that a partition is enough for.
using u32 = unsigned int;

constexpr int kChains = 8;   // independent, to cover the unit's latency
constexpr int kRounds = 32;  // in a turn of the loop

// Each thread does `fmas`, a multiple of 256. A chain is x -> x * x - 1.9, which is chaotic within +-1.9:
// it never settles, so the bits keep toggling, and one wrong step shows in the result.
extern "C" __global__ void __launch_bounds__(256, 4) multiply_add(u32 fmas, float* sums) {
    const u32 thread = blockIdx.x * 256 + threadIdx.x;
    float chains[kChains];
#pragma unroll
    for (int n = 0; n < kChains; ++n) chains[n] = float((thread * kChains + n) % (1 << 20)) / (1 << 20);
#pragma unroll 1
    for (u32 done = 0; done < fmas; done += kChains * kRounds)
#pragma unroll
        for (int i = 0; i < kChains * kRounds; ++i) chains[i % kChains] = fmaf(chains[i % kChains], chains[i % kChains], -1.9f);
    float sum = 0;
#pragma unroll
    for (const float chain : chains) sum += chain;
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(0xFFFFFFFF, sum, distance);
    if (thread % 32 == 0) sums[thread / 32] = sum;
}
