// Divides a product among a grid of any size. Tiles that do not fill a whole wave are split along k, and come first.
#pragma once
#include "cotenant/slot.cuh"

// Some steps along k of one tile.
struct Segment {
    u32 tile, begin, end;
};

// A worker is a block, or a cluster. There may be `ways` of them for each tile that is left over.
struct Shares {
    u32 tiles, steps, workers, left_over, sharers;

    __device__ Shares(u32 tiles, u32 steps, u32 workers, u32 ways)
        : tiles(tiles), steps(steps), workers(workers), left_over(tiles % workers) {
        const u32 most = left_over * (ways < steps ? ways : steps);
        sharers = most < workers ? most : workers;
    }

    // The steps of the left-over tiles are numbered through, and each sharer takes a run of them.
    __device__ u32 first_step(u32 sharer) const { return sharer * left_over * steps / sharers; }
    __device__ u32 owner(u32 step) const { return ((step + 1) * sharers - 1) / (left_over * steps); }

    // A run lies in two tiles at most, so each sharer has two places for partial sums.
    __device__ u32 place(u32 sharer, u32 tile) const { return 2 * sharer + (first_step(sharer) < tile * steps); }

    // Calls `visit` with each of a worker's segments, for as long as it returns true.
    template <class Visit>
    __device__ void each(u32 worker, Visit visit) const {
        u32 step = worker < sharers ? first_step(worker) : 0, whole = left_over + worker;
        const u32 end = worker < sharers ? first_step(worker + 1) : 0;
#pragma unroll 1
        while (step < end || whole < tiles) {
            Segment segment{whole, 0, steps};
            if (step < end) {
                const u32 tile = step / steps, to_end = end - tile * steps;
                segment = {tile, step % steps, to_end < steps ? to_end : steps};
                step += segment.end - segment.begin;
            } else {
                whole += workers;
            }
            if (!visit(segment)) return;
        }
    }
};
