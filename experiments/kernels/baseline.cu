// OCUDU's inline design: a kernel for each stage, around batched cuFFT. It takes BFP9, PRACH whose symbols are
// combined, and SRS of one symbol and tx port. All the jobs of a channel have one shape, and every stage is one launch.
#include "inline/fronthaul/wire.cuh"
#include "inline/warp.cuh"

constexpr int kThreads = 128, kWarps = kThreads / 32;

// One row of samples: where it is, and the first subcarrier that is taken.
struct Source {
    u32 row, first;
};

__device__ inline float block_sum(float value) {
    __shared__ float parts[kWarps];
    value = warp_sum(value);
    __syncthreads();
    if (lane() == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    return parts[0] + parts[1] + parts[2] + parts[3];
}

// Samples are kept as pairs of bfloat16, as in OCUDU.
__device__ inline float2 widen(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

// A block a row.
extern "C" __global__ void extract(Slot* slot, const u8* pool, const Source* sources, u32 step, u32 length,
                                   u32* samples) {
    const u8* packets = pool + 128ull * slot->descriptor()[0];
    const Source source = sources[blockIdx.x];
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += kThreads) {
        const float2 sample = read_sample(packets, source.row, Wire{0, 9, 1, 28}, source.first + step * i);
        samples[blockIdx.x * length + i] = __float_as_uint(sample.x) >> 16 | __float_as_uint(sample.y);
    }
}

// PRACH. A block a port.
extern "C" __global__ void combine_symbols(const u32* __restrict__ samples, u32 num_symbols, u32 length,
                                           float2* branches, float* energies) {
    float energy = 0;
    for (u32 k = threadIdx.x; k < length; k += kThreads) {
        float2 sum = {0, 0};
#pragma unroll 4
        for (u32 s = 0; s < num_symbols; ++s) {
            const float2 sample = widen(samples[(blockIdx.x * num_symbols + s) * length + k]);
            sum = sum + sample, energy += power(sample);
        }
        branches[blockIdx.x * length + k] = sum;
    }
    energy = block_sum(energy);
    if (threadIdx.x == 0) energies[blockIdx.x] = energy;
}

// A block a root. The transform is out of place, so its input's padding stays zero.
extern "C" __global__ void correlate(const float2* __restrict__ branches, const float2* __restrict__ sequences,
                                     const u32* roots, u32 num_ports, u32 length, u32 size, float2* products) {
    const u32 occasion = blockIdx.x / 64;
    const float2* root = sequences + roots[occasion] + blockIdx.x % 64 * length;
    for (u32 k = threadIdx.x; k < length; k += kThreads)
#pragma unroll 4
        for (u32 port = 0; port < num_ports; ++port)
            products[(blockIdx.x * num_ports + port) * size + k] =
                branches[(occasion * num_ports + port) * length + k] * root[k];
}

// Both channels. A block sums the ports' powers of `count` taps, from the tap -`early` on.
extern "C" __global__ void combine_ports(const float2* __restrict__ taps, u32 num_ports, u32 size, u32 early, u32 count,
                                         float* profiles) {
    for (u32 t = threadIdx.x; t < count; t += kThreads) {
        float sum = 0;
#pragma unroll 4
        for (u32 port = 0; port < num_ports; ++port)
            sum += power(taps[u64(blockIdx.x * num_ports + port) * size + ((t - early) & (size - 1))]);
        profiles[blockIdx.x * count + t] = sum;
    }
}

// A warp a preamble, each with a root of its own.
extern "C" __global__ void search_windows(Slot* slot, const float* __restrict__ profiles, const float* energies,
                                          u32 num_ports, u32 num_symbols, u32 length, u32 size, u32 width, u32 margin,
                                          u32 max_delay, float threshold) {
    const u32 window = blockIdx.x * kWarps + threadIdx.x / 32, occasion = window / 64, count = width + 2 * margin;
    const float* profile = profiles + window * count;
    const float gain = float(size) / length;
    float energy = 0;
    for (u32 t = lane(); t < count; t += 32) energy += profile[t];
    energy = warp_sum(energy);
    Peak peak;
    for (u32 d = lane(); d < width; d += 32)
        peak.offer(divide(profile[margin + d] * gain, fabsf(energy - profile[margin + d] * gain)), d);
    peak.share_in_warp();
    if (lane()) return;
    float4* record = reinterpret_cast<float4*>(slot->results) + 65 * occasion;
    const float received =
        profile[margin + peak.index] / (float(length * length * length) * num_ports * num_symbols * num_symbols);
    const u32 state = 5 * u32(peak.index) < 4 * max_delay ? 1 + (peak.value > threshold) : 0;
    record[1 + window % 64] = {peak.value / threshold, decibels(received), __uint_as_float(peak.index),
                               __uint_as_float(state)};
    if (window % 64) return;
    energy = 0;
    for (u32 port = 0; port < num_ports; ++port) energy += energies[occasion * num_ports + port];
    record[0] = {decibels(energy / (num_ports * num_symbols * length)), 0, 0, 0};
}

// SRS. A block a UE and rx port.
extern "C" __global__ void least_squares(const u32* __restrict__ samples, const float2* __restrict__ sequences,
                                         const u32* pilots, u32 num_rx, u32 length, u32 size, float2* estimates,
                                         float* energies) {
    const float2* pilot = sequences + pilots[blockIdx.x / num_rx];
    float energy = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += kThreads) {
        const float2 sample = widen(samples[blockIdx.x * length + i]);
        estimates[u64(blockIdx.x) * size + i] = sample * pilot[i], energy += power(sample);
    }
    energy = block_sum(energy);
    if (threadIdx.x == 0) energies[blockIdx.x] = energy;
}

// A warp a UE.
extern "C" __global__ void fit_peak(const float* __restrict__ profiles, int reach, float* delays) {
    const float* at = profiles + blockIdx.x * (2 * reach + 4) + reach + 2;
    const auto tap_of = [&](int rank) { return rank < reach ? rank : rank - 2 * reach; };
    Peak peak;
    for (int rank = lane(); rank < 2 * reach; rank += 32) peak.offer(at[tap_of(rank)], rank);
    peak.share_in_warp();
    at += tap_of(peak.index);
    const float fraction = -(0.4f * (at[2] - at[-2]) + 0.2f * (at[1] - at[-1])) /
                           (0.571429f * (at[2] + at[-2] - at[0]) - 0.285714f * (at[1] + at[-1]));
    if (lane() == 0) delays[blockIdx.x] = tap_of(peak.index) + (fabsf(fraction) <= 1 ? fraction : 0);
}

// A block a UE and rx port. `phasors` is OCUDU's table of 1,024.
extern "C" __global__ void compensate(float2* estimates, const float* delays, const float* anchors,
                                      const float2* __restrict__ phasors, u32 num_rx, u32 length, u32 size) {
    constexpr float kTurn = 6.283185307179586f;
    const float step = delays[blockIdx.x / num_rx] * (kTurn / size),
                anchor = __fmul_rn(step, anchors[blockIdx.x / num_rx]);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += kThreads) {
        float2& estimate = estimates[u64(blockIdx.x) * size + i];
        estimate = estimate * phasors[int(roundf(1024 * (__fmul_rn(i, step) + anchor) / kTurn)) & 1023];
    }
}

// A block a UE and rx port: the wideband coefficient, and what is left without it.
extern "C" __global__ void subtract(const float2* __restrict__ estimates, u32 length, u32 size, float2* channel,
                                    float* residuals) {
    estimates += u64(blockIdx.x) * size;
    float2 sum = {0, 0};
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += kThreads) sum = sum + estimates[i];
    const float2 mean = float2{block_sum(sum.x), block_sum(sum.y)} * (1.0f / length);
    float residual = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < length; i += kThreads) residual += power(estimates[i] - mean);
    residual = block_sum(residual);
    if (threadIdx.x == 0) channel[blockIdx.x] = mean, residuals[blockIdx.x] = residual;
}

// A warp a UE.
extern "C" __global__ void write_estimate(Slot* slot, u32 offset, const float2* channel, const float* energies,
                                          const float* residuals, const float* delays, u32 num_rx, u32 length,
                                          float tap_s) {
    const u32 first = blockIdx.x * num_rx;
    float energy = 0, residual = 0, gain = 0;
    for (u32 rx = lane(); rx < num_rx; rx += 32)
        energy += energies[first + rx], residual += residuals[first + rx], gain += power(channel[first + rx]);
    energy = warp_sum(energy), gain = warp_sum(gain);
    const float noise = warp_sum(residual) / ((length - 1) * num_rx), scale = rsqrtf(fmaxf(noise, 1e-4f * gain));
    float4* record = reinterpret_cast<float4*>(slot->results + offset) + blockIdx.x * (1 + num_rx);
    if (lane() == 0)
        *record = {decibels(energy / (length * num_rx)), decibels(gain / num_rx), noise, delays[blockIdx.x] * tap_s};
    for (u32 i = lane(); i < 2 * num_rx; i += 32)
        reinterpret_cast<float2*>(record + 1)[i] =
            i < num_rx ? channel[first + i] : channel[first + i - num_rx] * scale;
}
