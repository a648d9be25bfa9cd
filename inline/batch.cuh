// The radio's slot descriptor. batch.py writes it.
#pragma once
#include "cotenant/slot.cuh"

constexpr int kThreads = 128, kWarps = kThreads / 32;

struct Entry {
    u32 job;
    u32 result_offset;
};

// The part of a slot that one kernel works on.
struct Batch {
    const u8* packets;
    const Entry* entries;
    u32 count;

    // Word 0 places this slot's copy of the packets, in 128-byte units. Each kernel has two more words.
    __device__ Batch(Slot* slot, u32 kernel, const u8* pool) {
        const u32* words = slot->descriptor();
        packets = pool + 128ull * words[0];
        entries = reinterpret_cast<const Entry*>(words + words[1 + 2 * kernel]);
        count = words[2 + 2 * kernel];
    }
};

#ifdef __CUDA_ARCH__
extern __shared__ float2 shared_memory[];
#endif
