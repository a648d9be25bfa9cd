// The radio's slot descriptor. batch.py writes it for prepared rows, and native/dispatcher.h for received ones.
#pragma once
#include "cotenant/slot.cuh"
#include "inline/fronthaul/wire.cuh"

constexpr int kThreads = 128, kWarps = kThreads / 32;

// A job whose rows are fixed, in the run's table.
struct PreparedEntry {
    using Row = u32;
    u32 job;
    u32 result_offset;

    __device__ const Row* rows(Slot*, const u32* table) const { return table; }
};

// A job whose rows are in the descriptor, from its word `first_row` on.
struct ScatteredEntry {
    using Row = ScatteredRow;
    u32 job;
    u32 result_offset;
    u32 first_row;

    __device__ const Row* rows(Slot* slot, const u32*) const {
        return reinterpret_cast<const Row*>(slot->descriptor() + first_row);
    }
};

// The part of a slot that one kernel works on.
template <class Entry>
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
