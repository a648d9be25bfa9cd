// Device functions that all replacement kernels use.
#pragma once
#include "cotenant/slot.cuh"

enum Type { bfloat16, float16, float8_e4m3fn };

// Every kernel's last parameter. The shim launches one block on each SM of a partition, and may cut the range into
// several launches. A worker is `sms_per_unit` blocks, and worker w does the units first + w, first + w + workers, ...
// `guess_ns` is a rough time of all units on the whole card, by which the shim also tells shapes apart.
struct Units {
    u32 first, end, sms_per_unit, guess_ns;
};

// For `is_last_of`: eight for each SM. One array is enough, because the shim runs a process's kernels one by one, and
// none between the launches of one that it has cut.
__device__ u32 counters[2048];

// The next kernel may start now, and waits for this one to end before it touches what this one writes.
__device__ inline void let_the_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_the_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// An L2 cache policy.
constexpr u64 kEvictNormally = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

// Packs two floats as float16, or else as bfloat16.
__device__ inline u32 pack(float low, float high, bool is_float16) {
    u32 pair;
    if (is_float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// A warp calls this once it has stored its part of a result. The last of them gets true, and may read all parts.
// So none waits for another. The counter ends as zero again.
__device__ inline bool is_last_of(u32 warps, u32* counter) {
    u32 before = 0;
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(warps - 1)
                     : "memory");
    __syncwarp();
    return __shfl_sync(~0u, before, 0) == warps - 1;
}
