// A kernel that shows where it runs.
#include "cotenant/slot.cuh"

// Writes 1 + the number of each block's SM. It lingers, so that the blocks spread over every SM they may use.
extern "C" __global__ void mark_sms(Slot* slot) {
    u32 sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    if (threadIdx.x == 0) reinterpret_cast<u32*>(slot->results)[blockIdx.x] = 1 + sm;
    for (const u64 start = gpu_clock_ns(); gpu_clock_ns() - start < 30'000;) {
    }
}
