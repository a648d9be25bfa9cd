// Inverse DFTs and reductions that one warp does in its registers.
//
// A transform of N = 32 R points has two stages. Lane l holds x[l + 32 j] and transforms over j
// (first_stage). A lane then takes one row k < R and transforms over l (second_stage), which gives
// the taps k + R m, m < 32. The compiler drops the arithmetic of taps that are never used.
#pragma once
#include "cotenant/slot.cuh"

constexpr u32 kAllLanes = 0xFFFFFFFF;
constexpr int kRowStride = 33;  // one more than the banks, so that rows and columns are both conflict-free

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ inline float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
__device__ inline float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
__device__ inline float2 operator*(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
__device__ inline float2 conjugate(float2 a) { return {a.x, -a.y}; }
__device__ inline float power(float2 a) { return a.x * a.x + a.y * a.y; }
__device__ inline float decibels(float value) { return 10 * log10f(value); }

__device__ inline float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
}

// The largest value that it was offered, and the lowest index that had it.
struct Peak {
    float value = -1;
    int index = 0;

    __device__ void offer(float other, int other_index) {
        if (other > value || (other == value && other_index < index)) value = other, index = other_index;
    }
    __device__ void share_in_warp() {
#pragma unroll
        for (int distance = 16; distance; distance /= 2) {
            const float other = __shfl_xor_sync(kAllLanes, value, distance);
            offer(other, __shfl_xor_sync(kAllLanes, index, distance));
        }
    }
};

__device__ constexpr double cosine_of_turns(double turns) {
    const double angle = 6.283185307179586 * turns;
    double term = 1, sum = 1;
    for (int n = 2; n < 40; n += 2) sum += term *= -angle * angle / (n * (n - 1));
    return sum;
}

// Output K of a radix-2 step, and those after it.
template <int N, int K = 0>
__device__ __forceinline__ void combine(const float2* even, const float2* odd, float2* out) {
    constexpr float c = cosine_of_turns(double(K) / N), s = cosine_of_turns(double(K) / N - 0.25);
    float2 turned = odd[K];
    if constexpr (4 * K == N) turned = {-turned.y, turned.x};
    else if constexpr (K > 0) turned = turned * float2{c, s};
    out[K] = even[K] + turned;
    out[K + N / 2] = even[K] - turned;
    if constexpr (K + 1 < N / 2) combine<N, K + 1>(even, odd, out);
}

// Unnormalised, of in[0], in[Stride], ...
template <int N, int Stride = 1>
__device__ __forceinline__ void inverse_dft(const float2* in, float2* out) {
    if constexpr (N == 1) {
        out[0] = in[0];
    } else {
        float2 even[N / 2], odd[N / 2];
        inverse_dft<N / 2, 2 * Stride>(in, even);
        inverse_dft<N / 2, 2 * Stride>(in + Stride, odd);
        combine<N>(even, odd, out);
    }
}

// The whole block fills twiddles[32 k + l] = exp(2 pi j k l / N).
template <int R>
__device__ inline void make_twiddles(float2* twiddles) {
    for (int i = threadIdx.x; i < 32 * R; i += blockDim.x)
        sincospif(float(i / 32 * (i % 32)) / (16 * R), &twiddles[i].y, &twiddles[i].x);
}

// Leaves R rows in shared memory.
template <int R>
__device__ __forceinline__ void first_stage(const float2 (&x)[R], const float2* twiddles, float2* rows) {
    const int lane = threadIdx.x % 32;
    float2 partial[R];
    inverse_dft<R>(x, partial);
#pragma unroll
    for (int k = 0; k < R; ++k) rows[k * kRowStride + lane] = k ? partial[k] * twiddles[32 * k + lane] : partial[k];
}

__device__ __forceinline__ void second_stage(const float2* rows, int row, float2 (&taps)[32]) {
    float2 x[32];
#pragma unroll
    for (int l = 0; l < 32; ++l) x[l] = rows[row * kRowStride + l];
    inverse_dft<32>(x, taps);
}
