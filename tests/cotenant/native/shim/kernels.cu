// The test programs' kernels. tests/fake_driver/lazy/kernels.h has their CPU versions.
#include "cotenant/slot.cuh"

__device__ void linger(u32 duration_ns) {
    for (const u64 start = gpu_clock_ns(); gpu_clock_ns() - start < duration_ns;) {
    }
}

// No two of these commute.
extern "C" __global__ void step(u32* cell, u32 addend) {
    const u32 old = *cell;
    linger(addend % 8 * 3000);
    *cell = old * 31 + addend;
}

extern "C" __global__ void mark_sms(u32* marks, u32 duration_ns) {
    u32 sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    marks[sm] = 1;
    linger(duration_ns);
}

// Appends its start and end to a list whose first word is its length.
extern "C" __global__ void spin(u64* times, u32 duration_ns) {
    const u64 start = gpu_clock_ns();
    linger(duration_ns);
    times[++*times] = start;
    times[++*times] = gpu_clock_ns();
}

// Adds 1 to each block's own count.
extern "C" __global__ void count_blocks(u32* counts, u32 ns_per_block) {
    linger(ns_per_block);
    if (threadIdx.x == 0) ++counts[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)];
}
