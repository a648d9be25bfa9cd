// A one-thread kernel between two pieces of a co-tenant's work. It times them, and may hold the second one back.
#include "cotenant/slot.cuh"
#include "cotenant/tenants/marker.h"

extern "C" __global__ void mark(const cotenant::Marker marker) {
#if __CUDA_ARCH__ >= 900
    // The kernels on either side may still overlap, as if there were no marker.
    asm volatile("griddepcontrol.launch_dependents;\n\tgriddepcontrol.wait;" ::: "memory");
#endif
    const u64 arrived_ns = gpu_clock_ns();
    const auto [word, value, window, until_ns] = marker.condition;
    const u64 limit_ns = min(until_ns, arrived_ns + cotenant::kMaxMarkerWaitNs);
#pragma unroll 1
    while (word && *static_cast<const volatile u32*>(word) - value >= window && gpu_clock_ns() < limit_ns) __nanosleep(200);
    if (marker.tier_word) *marker.tier_word = marker.tier;
    if (volatile cotenant::Stamp* stamp = marker.stamp) stamp->arrived_ns = arrived_ns, stamp->left_ns = gpu_clock_ns();
}
