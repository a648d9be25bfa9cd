// The GEMM ladder. Every kernel computes y = max(x W + bias, lowest), in blocks of 256 threads.
// `inputs` and `outputs` are multiples of 128, padded with zero weights; `rows` is any number.
// FP32, FP16 and INT8 choose the kernels to compile. `ladder.py` lists them again, with their tiles.
#include "cotenant/engine/scalar.cuh"
#include "cotenant/engine/tensor.cuh"

#define GEMM(name, blocks_per_sm, ...)                                                                              \
    extern "C" __global__ void __launch_bounds__(kThreads, blocks_per_sm)                                           \
        gemm_##name(const void* x, const void* weights, const float* scales, const float* bias, void* y, u32 rows, \
                    u32 inputs, u32 outputs, float lowest, u32 parts, float* partials, u32* arrivals) {             \
        __VA_ARGS__::run({x, weights, scales, bias, y, rows, inputs, outputs, lowest, parts, partials, arrivals});  \
    }

#ifdef FP32
GEMM(fp32_naive_16x16, 4, Scalar<kNaive, 16, 16, 16, 1, 1>)
GEMM(fp32_tiled_16x16, 4, Scalar<kTiled, 16, 16, 16, 1, 1>)
GEMM(fp32_coalesced_16x16, 4, Scalar<kCoalesced, 16, 16, 16, 1, 1>)
GEMM(fp32_double_buffered_16x16, 4, Scalar<kDoubleBuffered, 16, 16, 16, 1, 1>)
GEMM(fp32_register_blocked_128x128, 2, Scalar<kRegisterBlocked, 128, 128, 8, 8, 8>)
GEMM(fp32_vectorised_128x128, 2, Scalar<kVectorised, 128, 128, 8, 8, 8>)
GEMM(fp32_fused_16x64, 4, Scalar<kFused, 16, 64, 64, 1, 4>)
GEMM(fp32_fused_64x64, 3, Scalar<kFused, 64, 64, 16, 4, 4>)
GEMM(fp32_fused_128x128, 2, Scalar<kFused, 128, 128, 8, 8, 8>)
GEMM(fp32_batched_128x128, 2, Scalar<kBatched, 128, 128, 8, 8, 8>)

// The second launch of the rungs below `fused`, with a block of kAlignment threads for as many values.
extern "C" __global__ void activate(float* y, const float* bias, u32 outputs, float lowest) {
    const u32 column = blockIdx.x % (outputs / kAlignment) * kAlignment + threadIdx.x;
    y += u64(blockIdx.x) * kAlignment + threadIdx.x;
    *y = at_least(*y + bias[column], lowest);
}
#endif

#define TENSOR_GEMMS(precision, Weight)                                \
    GEMM(precision##_tensor_16x32, 2, Tensor<Weight, 16, 32, 1, 1>)    \
    GEMM(precision##_tensor_16x64, 2, Tensor<Weight, 16, 64, 1, 1>)    \
    GEMM(precision##_tensor_32x64, 2, Tensor<Weight, 32, 64, 1, 1>)    \
    GEMM(precision##_tensor_64x128, 2, Tensor<Weight, 64, 128, 2, 4>)  \
    GEMM(precision##_tensor_128x128, 2, Tensor<Weight, 128, 128, 2, 4>)

#ifdef FP16
TENSOR_GEMMS(fp16, u16)
#endif
#ifdef INT8
TENSOR_GEMMS(int8, u8)
#endif

// Seeded values of `size` bytes each: floats or halves that are uniform within +-limit, or any bytes.
extern "C" __global__ void randomise(void* values, u64 count, u32 size, u64 seed, float limit) {
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += u64(gridDim.x) * blockDim.x) {
        u64 bits = (i + (seed << 40)) * 0x9E3779B97F4A7C15;  // SplitMix64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        const float value = limit * (float(u32(bits >> 40)) / (1 << 23) - 1);
        if (size == 4) static_cast<float*>(values)[i] = value;
        if (size == 2) static_cast<u16*>(values)[i] = to_half(value);
        if (size == 1) static_cast<u8*>(values)[i] = 1 + u32(bits >> 40) % 255;
    }
}
