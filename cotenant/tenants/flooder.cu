// Reads HBM as fast as its SMs can: the worst neighbour that a partition can have.
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int kLoads = 8;  // in flight, a thread

// Each block sums `per_block` vectors, a multiple of kLoads times its size, into one word a warp.
extern "C" __global__ void __launch_bounds__(256, 4) flood(const uint4* __restrict__ data, u32 per_block, u32* sums) {
    data += u64(blockIdx.x) * per_block;
    u32 sum = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < per_block; i += kLoads * 256) {
        uint4 values[kLoads];
#pragma unroll
        for (int n = 0; n < kLoads; ++n) values[n] = data[i + n * 256];
#pragma unroll
        for (const uint4& value : values) sum += value.x + value.y + value.z + value.w;
    }
    sum = __reduce_add_sync(0xFFFFFFFF, sum);
    if (threadIdx.x % 32 == 0) sums[blockIdx.x * 8 + threadIdx.x / 32] = sum;
}

extern "C" __global__ void scramble(u32* words, u64 count) {
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += u64(gridDim.x) * blockDim.x) {
        const u32 bits = u32(i) * 2654435761u;
        words[i] = (bits ^ bits >> 15) * 2246822519u;
    }
}
