// PRACH detection from wire bytes to the result record. detector.py is the NumPy twin.
//
// A block takes one occasion and a few of its roots. It decompresses the branches into shared
// memory; each warp correlates them with its roots, and searches those roots' windows.
#include "inline/batch.cuh"
#include "inline/fronthaul/wire.cuh"
#include "inline/warp.cuh"

struct PrachJob {
    Wire wire;
    u32 roots;  // into the table of sequences
    u32 num_roots, windows_per_root, n_cs;
    u32 num_branches, symbols_per_branch, re_offset;
    u32 window_taps, margin_taps, max_delay_taps;
    u32 first_preamble, num_preambles;
    float threshold, power_scale;
};

struct alignas(16) PrachWindow {
    float metric, power_db;
    int delay_taps;
    u32 state;
};

struct PrachResult {
    float rssi_db;
    PrachWindow windows[64];
};

template <int R, class Entry>
struct Prach {
    using Row = typename Entry::Row;
    static constexpr int kSize = 32 * R, kLength = R == 32 ? 839 : 139;
    static constexpr int kRootsPerWarp = 32 / R, kRootsPerBlock = kWarps * kRootsPerWarp;
    static constexpr int kBranches = 4;                  // in shared memory at once
    static constexpr int kProfileStride = kSize + R % 32;  // spreads a warp's roots over the banks

    // job.py sizes the launch from this layout.
    struct Shared {
        float2 twiddles[kSize];
        float2 rows[kWarps][32 * kRowStride];
        float2 branches[kBranches * kLength];
        float energy[kWarps];
    };

    // Returns this thread's part of the energy received.
    __device__ static float read_branches(const PrachJob& job, const u8* packets, const Row* rows, u32 count,
                                          float2* branches) {
        float energy = 0;
        for (u32 i = threadIdx.x; i < count * kLength; i += kThreads) {
            const Row* symbols = rows + i / kLength * job.symbols_per_branch;
            float2 sum = {0, 0};
#pragma unroll 4
            for (u32 s = 0; s < job.symbols_per_branch; ++s) {
                const float2 sample = read_sample(packets, symbols[s], job.wire, job.re_offset + i % kLength);
                energy += power(sample);
                sum = sum + sample;
            }
            branches[i] = sum;
        }
        return energy;
    }

    // Adds one branch's delay profiles. Lane l keeps the taps l % R + R m of the warp's root l / R.
    __device__ __forceinline__ static void correlate(const float2* branch, const float2* roots, u32 num_roots,
                                                     const float2* twiddles, float2* rows, float (&profile)[32]) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (u32 root = 0; root < kRootsPerWarp; ++root) {
            const float2* sequence = roots + min(root, num_roots - 1) * kLength;
            float2 x[R];
#pragma unroll
            for (int j = 0; j < R; ++j) {
                const int k = lane + 32 * j;
                x[j] = k < kLength ? branch[k] * conjugate(__ldg(sequence + k)) : float2{0, 0};
            }
            first_stage<R>(x, twiddles, rows + root * R * kRowStride);
        }
        __syncwarp();
        float2 taps[32];
        second_stage(rows, lane, taps);
#pragma unroll
        for (int m = 0; m < 32; ++m) profile[m] += power(taps[m]);
        __syncwarp();
    }

    __device__ static void search(const PrachJob& job, const float* profile, u32 shift, u32 preamble,
                                  PrachWindow* window) {
        const u32 lane = threadIdx.x % 32;
        const u32 start = 2 * kSize - job.n_cs * shift * kSize / kLength;
        constexpr float kGain = float(kSize) / kLength;
        float energy = 0;
        for (u32 m = lane; m < job.window_taps + 2 * job.margin_taps; m += 32)
            energy += profile[(start - job.margin_taps + m) % kSize];
        energy = warp_sum(energy);
        Peak peak;
        for (u32 d = lane; d < job.window_taps; d += 32) {
            // The branches are already summed, so the stand-in for zero applies to their sum.
            const float signal = profile[(start + d) % kSize] * kGain, rest = fabsf(energy - signal);
            peak.offer(signal / (rest > 0 ? rest : 1e-9f * job.num_branches), d);
        }
        peak.share_in_warp();
        if (lane) return;
        const bool searched = energy > 0 && preamble - job.first_preamble < job.num_preambles &&
                              5 * u32(peak.index) < 4 * job.max_delay_taps;
        const float signal = profile[(start + peak.index) % kSize] * kGain;
        *window = {peak.value / job.threshold, decibels(signal / job.power_scale), peak.index,
                   searched ? 1u + (peak.value > job.threshold) : 0u};
    }

    __device__ static void detect(const PrachJob& job, u32 first_root, const u8* packets, const Row* row_offsets,
                                  const float2* sequences, Shared& shared, PrachResult* result) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        const u32 root = first_root + warp * kRootsPerWarp;
        const u32 num_roots = root < job.num_roots ? min(job.num_roots - root, u32(kRootsPerWarp)) : 0;
        float profile[32] = {}, energy = 0;
        for (u32 first = 0; first < job.num_branches; first += kBranches) {
            const u32 count = min(job.num_branches - first, u32(kBranches));
            const Row* rows = row_offsets + job.wire.first_row + first * job.symbols_per_branch;
            __syncthreads();
            energy += read_branches(job, packets, rows, count, shared.branches);
            __syncthreads();
            for (u32 branch = 0; num_roots && branch < count; ++branch)
                correlate(shared.branches + branch * kLength, sequences + job.roots + root * kLength, num_roots,
                          shared.twiddles, shared.rows[warp], profile);
        }

        float* profiles = reinterpret_cast<float*>(shared.rows[warp]);
#pragma unroll
        for (int m = 0; m < 32; ++m)
            profiles[lane / R * kProfileStride + lane % R + R * m] = profile[m] * (1.0f / (kSize * kLength));
        __syncwarp();
        for (u32 i = 0; i < num_roots; ++i) {
            const u32 first = (root + i) * job.windows_per_root;
            for (u32 shift = 0; shift < job.windows_per_root && first + shift < 64; ++shift)
                search(job, profiles + i * kProfileStride, shift, first + shift, &result->windows[first + shift]);
        }

        if (first_root) return;
        energy = warp_sum(energy);
        if (lane == 0) shared.energy[warp] = energy;
        __syncthreads();
        if (threadIdx.x) return;
        for (int other = 1; other < kWarps; ++other) energy += shared.energy[other];
        result->rssi_db = decibels(energy / (job.num_branches * job.symbols_per_branch * kLength));
    }

    __device__ static void run(Slot* slot, u32 kernel, const u8* pool, const u32* row_offsets,
                               const float2* sequences, const PrachJob* jobs) {
        const Batch<Entry> batch(slot, kernel, pool);
        const u32 num_items = batch.count * (64 / kRootsPerBlock);
        if (blockIdx.x >= num_items) return;
        Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
        make_twiddles<R>(shared.twiddles);
        for (u32 item = blockIdx.x; item < num_items; item += gridDim.x) {
            const Entry entry = batch.entries[item % batch.count];
            const PrachJob job = jobs[entry.job];
            const u32 first_root = item / batch.count * kRootsPerBlock;
            if (first_root < job.num_roots)
                detect(job, first_root, batch.packets, entry.rows(slot, row_offsets), sequences, shared,
                       reinterpret_cast<PrachResult*>(slot->results + entry.result_offset));
        }
    }
};

#ifdef DFT_SIZE
static_assert(sizeof(Prach<DFT_SIZE / 32, ENTRY_TYPE>::Shared) == SHARED_BYTES, "job.py has another layout");

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    ENTRY(Slot* slot, u32 kernel, const u8* pool, const u32* row_offsets, const float2* sequences,
          const PrachJob* jobs) {
    Prach<DFT_SIZE / 32, ENTRY_TYPE>::run(slot, kernel, pool, row_offsets, sequences, jobs);
}
#endif
