// Takes up its SM, and nothing else.
#include "cotenant/slot.cuh"

extern "C" __global__ void linger(u32 duration_ns) {
    for (const u64 start = gpu_clock_ns(); gpu_clock_ns() - start < duration_ns;) __nanosleep(500);
}
