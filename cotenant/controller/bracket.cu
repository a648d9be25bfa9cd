// The first and the last node of every slot's graph.
#include "cotenant/slot.cuh"

// Stamps in native/slot_loop.h.
struct Stamps {
    u64 start_ns, critical_end_ns, end_ns;
    u32 sequence;
};

// Fetches the slot from the host in one round trip, so that no other kernel reads over PCIe.
extern "C" __global__ void begin_slot(const uint4* mailbox, u32 count, Slot* slot) {
    const u64 now = gpu_clock_ns();
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) reinterpret_cast<uint4*>(slot)[i] = __ldcv(mailbox + i);
    __syncthreads();
    if (threadIdx.x == 0) slot->start_ns = now;
}

extern "C" __global__ void end_slot(Slot* slot, volatile Stamps* stamps) {
    end_critical_phase(slot);
    const u32 sequence = slot->sequence;
    stamps->start_ns = slot->start_ns;
    stamps->critical_end_ns = slot->critical_end_ns;
    stamps->end_ns = gpu_clock_ns();
    __threadfence_system();
    stamps->sequence = sequence;
}
