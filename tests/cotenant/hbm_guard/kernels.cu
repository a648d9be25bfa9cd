// Kernels with the control flow that a gate must survive.
#include "cotenant/slot.cuh"

// Threads leave early, loop for different lengths, and share through barriers and shuffles.
extern "C" __global__ void ragged(const float* input, u32 count, float* output) {
    __shared__ float partial[8];
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
    for (u32 round = 0; round < 16; ++round) {
        if ((thread + round) % 3)
            for (u32 i = 0; i < thread % 61; ++i) sum = sum * 0.5f + input[(thread * 977 + i * 4099 + round) % count];
        sum += __shfl_xor_sync(0xFFFFFFFF, sum, 1 + round);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
        __syncthreads();
        sum = 0.25f * (sum + partial[round % 8]);
        __syncthreads();
    }
    if (thread % 5 == 0) return;
    for (u32 i = 0; i < thread % 7; ++i) sum += input[i * 31];
    output[thread] = sum;
}

// Says when it got through its entry gate.
extern "C" __global__ void pass_gate(u64* time) { *time = gpu_clock_ns(); }

// Says when each turn of its loop began.
extern "C" __global__ void log_turns(u64* times, u32 count) {
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
        times[i] = gpu_clock_ns();
        __nanosleep(2000);
    }
}

// Each block adds its place in a grid of three dimensions to its own 32 words.
extern "C" __global__ void locate(u32* output) {
    __shared__ u32 places[32];
    const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    places[threadIdx.x] = 1 + threadIdx.x + (blockIdx.x << 8 | blockIdx.y << 12 | blockIdx.z << 16 | gridDim.z << 20);
    __syncthreads();
    output[32 * block + threadIdx.x] += places[31 - threadIdx.x];
}
