// Divides a product into units of work. Tiles that are left over from whole waves are split along k, and come first.
#pragma once
#include "cotenant/slot.cuh"

// Some steps along k of one tile.
struct Segment {
    u32 unit, tile, begin, end;
};

// The first `sharers` units divide the first `left_over` tiles, and each later unit is one whole tile. The adapter
// works these out for a fixed number of workers (adapters/tilings.py), so the grid never changes the order of a sum.
struct Shares {
    u32 steps, left_over, sharers;

    // The steps of the left-over tiles are numbered through, and each sharer takes a run of them.
    __device__ u32 first_step(u32 sharer) const { return sharer * left_over * steps / sharers; }
    __device__ u32 owner(u32 step) const { return ((step + 1) * sharers - 1) / (left_over * steps); }

    // A run lies in two tiles at most, so each sharer has two places for partial sums.
    __device__ u32 place(u32 sharer, u32 tile) const { return 2 * sharer + (first_step(sharer) < tile * steps); }

    // Calls `visit` with each segment of the units from `unit` to `end`, `stride` apart, while it returns true.
    template <class Visit>
    __device__ void each(u32 unit, u32 end, u32 stride, Visit visit) const {
#pragma unroll 1
        for (bool is_in_second_tile = false; unit < end; unit += is_in_second_tile ? 0 : stride) {
            Segment segment{unit, unit - sharers + left_over, 0, steps};
            if (unit < sharers) {
                const u32 step = first_step(unit), tile = step / steps + is_in_second_tile;
                const u32 to_end = first_step(unit + 1) - tile * steps;
                segment = {unit, tile, is_in_second_tile ? 0 : step % steps, to_end < steps ? to_end : steps};
                is_in_second_tile = to_end > steps;
            }
            if (!visit(segment)) return;
        }
    }
};
