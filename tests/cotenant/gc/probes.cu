// Kernels that show where and when they run. Every wait has a timeout.
#include "cotenant/slot.cuh"

// Writes 1 + the number of each block's SM. It lingers, so that the blocks spread over every SM they may use.
extern "C" __global__ void mark_sms(Slot* slot) {
    u32 sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    if (threadIdx.x == 0) reinterpret_cast<u32*>(slot->results)[blockIdx.x] = 1 + sm;
    for (const u64 start = gpu_clock_ns(); gpu_clock_ns() - start < 30'000;) {
    }
}

struct Meeting {
    u32 tenants, radios, radios_met, tenants_released;
};

__device__ bool wait_for(const u32* counter, u32 count, u64 timeout_ns) {
    for (const u64 start = gpu_clock_ns(); gpu_clock_ns() - start < timeout_ns; __nanosleep(1000))
        if (*static_cast<const volatile u32*>(counter) >= count) return true;
    return false;
}

// Holds every thread slot of its SMs until all the radio's blocks have met, or a second has passed.
extern "C" __global__ void __launch_bounds__(1024) occupy(Meeting* meeting, u32 radio_blocks) {
    if (threadIdx.x == 0) {
        atomicAdd(&meeting->tenants, 1);
        if (wait_for(&meeting->radios_met, radio_blocks, 1'000'000'000)) atomicAdd(&meeting->tenants_released, 1);
    }
    __syncthreads();
}

// Its blocks meet only if they are all resident at once.
extern "C" __global__ void __launch_bounds__(1024) meet(Meeting* meeting) {
    if (threadIdx.x == 0) {
        atomicAdd(&meeting->radios, 1);
        if (wait_for(&meeting->radios, gridDim.x, 100'000'000)) atomicAdd(&meeting->radios_met, 1);
    }
    __syncthreads();
}
