// Half precision and the tensor cores' instruction, on the CPU.
#pragma once
#include "emulate.h"

inline unsigned short to_half(float value) { return same_bits<unsigned short>(_Float16(value)); }
inline float half_of(unsigned pair, int which) { return same_bits<_Float16>((unsigned short)(pair >> 16 * which)); }
inline unsigned subtract_halves(unsigned a, unsigned b) {
    return to_half(half_of(a, 0) - half_of(b, 0)) | unsigned(to_half(half_of(a, 1) - half_of(b, 1))) << 16;
}
inline uint4 load_once(const uint4* address) { return *address; }

// mma.m16n8k16, with its fragments spread over the lanes as the PTX manual says.
inline void mma(float (&sum)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    static struct { float a[16][16], b[8][16]; } warps[32];
    auto& [a, b] = warps[threadIdx.x / 32];
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 2; ++i) {
        a[group][pair + i] = half_of(a0, i), a[group + 8][pair + i] = half_of(a1, i);
        a[group][pair + 8 + i] = half_of(a2, i), a[group + 8][pair + 8 + i] = half_of(a3, i);
        b[group][pair + i] = half_of(b0, i), b[group][pair + 8 + i] = half_of(b1, i);
    }
    __syncwarp();
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k) sum[i] += a[group + i / 2 * 8][k] * b[pair + i % 2][k];
    __syncwarp();
}
