// SRS estimation from wire bytes to the result record. estimator.py is the NumPy twin.
//
// A block takes one UE, and each warp one rx port at a time. The first pass finds the delay, and
// computes only the taps that are searched. The second reads the samples again, now from cache.
#include "inline/batch.cuh"
#include "inline/fronthaul/wire.cuh"
#include "inline/warp.cuh"

struct SrsJob {
    Wire wire;
    u32 pilots[4];  // into the table of sequences, by tx port
    u32 first_subcarrier[2];  // of the carrier, by comb offset in use
    u32 row_subcarrier;       // the carrier subcarrier at which a row starts
    u32 length, comb, num_combs, num_rx, num_tx, num_symbols, search_taps;
    float tap_s;
};

// The channel and the normalised channel follow, each [rx][tx].
struct alignas(16) SrsResult {
    float epre_db, rsrp_db, noise_variance, time_alignment_s;
};

template <int R, class Entry>
struct Srs {
    using Row = typename Entry::Row;
    static constexpr int kSize = 32 * R;
    static constexpr int kColumns = ((kSize + 1) * 3300 / 4096 + 31) / 32;  // the rest is always padding
    static constexpr int kBands = 6;  // taps -3 R to 3 R cover the search and the two neighbours of its ends
    static constexpr int kRowsPerLane = (R + 31) / 32;

    // job.py sizes the launch from this layout.
    struct Shared {
        float2 twiddles[kSize];
        float2 rows[kWarps][R * kRowStride];  // the second pass keeps the derotation here
        float2 channel[64 * 4];
        float profile[kWarps][kBands * R];
        float sums[kWarps][4];
    };

    // Sums one port's comb over the symbols into x, with zeros past its end. Returns this lane's energy.
    __device__ __forceinline__ static float read_comb(const SrsJob& job, const u8* packets, const Row* row_offsets,
                                                      u32 rx, u32 comb, float2 (&x)[R]) {
        const u32 lane = threadIdx.x % 32, start = job.first_subcarrier[comb] - job.row_subcarrier;
        const u32 length = job.length, step = job.comb;
        const Wire wire = job.wire;
        float energy = 0;
#pragma unroll
        for (int j = 0; j < R; ++j) x[j] = {0, 0};
        for (u32 s = 0; s < job.num_symbols; ++s) {
            const Row row = row_offsets[wire.first_row + rx * job.num_symbols + s];
#pragma unroll
            for (int j = 0; j < kColumns; ++j) {
                const u32 i = lane + 32 * j;  // clamped, not skipped, so that the loads overlap
                const float2 sample = read_sample(packets, row, wire, start + step * min(i, length - 1));
                if (i < length) x[j] = x[j] + sample, energy += power(sample);
            }
        }
        return energy;
    }

    __device__ static float2 pilot(const float2* pilots, u32 length, int column) {
        const u32 i = threadIdx.x % 32 + 32 * column;
        return i < length ? __ldg(pilots + i) : float2{0, 0};
    }

    // Returns the delay of one tx port in taps, the same in every thread.
    __device__ static float find_delay(const SrsJob& job, u32 tx, const u8* packets, const Row* row_offsets,
                                       const float2* sequences, Shared& shared) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        float profile[kRowsPerLane][kBands] = {};
        __syncthreads();
        for (u32 rx = warp; rx < job.num_rx; rx += kWarps) {
            float2 x[R];
            read_comb(job, packets, row_offsets, rx, tx % job.num_combs, x);
            const float2* pilots = sequences + job.pilots[tx];
#pragma unroll
            for (int j = 0; j < kColumns; ++j) x[j] = x[j] * conjugate(pilot(pilots, job.length, j));
            first_stage<R>(x, shared.twiddles, shared.rows[warp]);
            __syncwarp();
#pragma unroll
            for (int n = 0; n < kRowsPerLane; ++n) {
                float2 taps[32];
                second_stage(shared.rows[warp], (lane + 32 * n) % R, taps);
#pragma unroll
                for (int band = 0; band < kBands; ++band) profile[n][band] += power(taps[(band + 32 - kBands / 2) % 32]);
            }
            __syncwarp();
        }
#pragma unroll
        for (int n = 0; n < kRowsPerLane; ++n)
#pragma unroll
            for (int band = 0; band < kBands; ++band)
                if (lane < R) shared.profile[warp][band * R + lane + 32 * n] = profile[n][band];
        __syncthreads();

        const auto at = [&](int tap) {
            float sum = 0;
            for (int w = 0; w < kWarps; ++w) sum += shared.profile[w][tap + kBands / 2 * R];
            return sum;
        };
        const int reach = job.search_taps;
        const auto tap_of = [&](int rank) { return rank < reach ? rank : rank - 2 * reach; };  // late wins a tie
        Peak peak;
        for (int rank = lane; rank < 2 * reach; rank += 32) peak.offer(at(tap_of(rank)), rank);
        peak.share_in_warp();
        const int tap = tap_of(peak.index);
        const float early2 = at(tap - 2), early1 = at(tap - 1), late1 = at(tap + 1), late2 = at(tap + 2);
        const float fraction = -(0.4f * (late2 - early2) + 0.2f * (late1 - early1)) /
                               (0.571429f * (late2 + early2 - peak.value) - 0.285714f * (late1 + early1));
        return tap + (fabsf(fraction) <= 1 ? fraction : 0);
    }

    // OCUDU rounds the phase to 1/1024 of a turn, with these operations in this order.
    __device__ static void make_derotation(const SrsJob& job, float delay_taps, float2* rotation) {
        constexpr float kTurn = 6.283185307179586f;
        const float step = delay_taps * (kTurn / kSize);
        for (u32 comb = 0; comb < job.num_combs; ++comb) {
            const float anchor = step * job.first_subcarrier[comb] / job.comb;
            for (u32 i = threadIdx.x; i < 32 * kColumns; i += kThreads) {
                const int index = int(roundf(1024 * (__fmul_rn(float(i), step) + anchor) / kTurn));
                float2& phasor = rotation[comb * kSize + i];
                sincospif(float(index & 1023) / 512, &phasor.y, &phasor.x);
            }
        }
    }

    __device__ static void estimate(const SrsJob& job, const u8* packets, const Row* row_offsets,
                                    const float2* sequences, Shared& shared, SrsResult* result) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        float delay_taps = 0;
        for (u32 tx = 0; tx < job.num_tx; ++tx) delay_taps += find_delay(job, tx, packets, row_offsets, sequences, shared);
        delay_taps /= job.num_tx;
        float2* rotation = reinterpret_cast<float2*>(shared.rows);
        make_derotation(job, delay_taps, rotation);
        __syncthreads();

        const u32 length = job.length;
        float energy = 0, residual = 0, gain = 0;
        for (u32 item = warp; item < job.num_rx * job.num_combs; item += kWarps) {
            const u32 rx = item / job.num_combs, comb = item % job.num_combs;
            float2 x[R];
            energy += read_comb(job, packets, row_offsets, rx, comb, x);
#pragma unroll
            for (int j = 0; j < kColumns; ++j) x[j] = x[j] * rotation[comb * kSize + lane + 32 * j];
            // The ports of one comb are orthogonal, so taking one out leaves the next one's estimate as it is.
            for (u32 tx = comb; tx < job.num_tx; tx += job.num_combs) {
                const float2* pilots = sequences + job.pilots[tx];
                float2 sum = {0, 0};
#pragma unroll
                for (int j = 0; j < kColumns; ++j) sum = sum + x[j] * conjugate(pilot(pilots, length, j));
                const float2 mean = float2{warp_sum(sum.x), warp_sum(sum.y)} * (1.0f / length);
#pragma unroll
                for (int j = 0; j < kColumns; ++j) x[j] = x[j] - mean * pilot(pilots, length, j);
                const float2 channel = mean * (1.0f / job.num_symbols);
                gain += power(channel);
                if (lane == 0) shared.channel[rx * job.num_tx + tx] = channel;
            }
#pragma unroll
            for (int j = 0; j < kColumns; ++j) residual += power(x[j]);
        }
        energy = warp_sum(energy), residual = warp_sum(residual);
        if (lane == 0) shared.sums[warp][0] = energy, shared.sums[warp][1] = residual, shared.sums[warp][2] = gain;
        __syncthreads();

        energy = residual = gain = 0;
        for (const auto& sums : shared.sums) energy += sums[0], residual += sums[1], gain += sums[2];
        const u32 num_paths = job.num_rx * job.num_tx, num_rows = job.num_rx * job.num_combs;
        const u32 num_samples = job.num_symbols * length;
        const float noise = residual / ((num_samples - job.num_tx / job.num_combs) * num_rows);
        const float scale = 1 / fmaxf(sqrtf(noise), 0.01f * sqrtf(gain));
        float2* matrices = reinterpret_cast<float2*>(result + 1);
        for (u32 i = threadIdx.x; i < 2 * num_paths; i += kThreads)
            matrices[i] = i < num_paths ? shared.channel[i] : shared.channel[i - num_paths] * scale;
        if (threadIdx.x == 0)
            *result = {decibels(energy / (num_samples * num_rows)), decibels(gain / num_paths), noise,
                       delay_taps * job.tap_s};
    }

    __device__ static void run(Slot* slot, u32 kernel, const u8* pool, const u32* row_offsets,
                               const float2* sequences, const SrsJob* __restrict__ jobs) {
        const Batch<Entry> batch(slot, kernel, pool);
        if (blockIdx.x >= batch.count) return;
        Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
        make_twiddles<R>(shared.twiddles);
        for (u32 item = blockIdx.x; item < batch.count; item += gridDim.x) {
            const Entry entry = batch.entries[item];
            estimate(jobs[entry.job], batch.packets, entry.rows(slot, row_offsets), sequences, shared,
                     reinterpret_cast<SrsResult*>(slot->results + entry.result_offset));
        }
    }
};

#ifdef DFT_SIZE
static_assert(sizeof(Srs<DFT_SIZE / 32, ENTRY_TYPE>::Shared) == SHARED_BYTES, "job.py has another layout");

extern "C" __global__ void __launch_bounds__(kThreads, DFT_SIZE > 1024 ? 2 : 3)
    ENTRY(Slot* slot, u32 kernel, const u8* pool, const u32* row_offsets, const float2* sequences,
          const SrsJob* jobs) {
    Srs<DFT_SIZE / 32, ENTRY_TYPE>::run(slot, kernel, pool, row_offsets, sequences, jobs);
}
#endif
