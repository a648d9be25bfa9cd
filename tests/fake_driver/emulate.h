// Runs CUDA source on the CPU: a block's threads are fibers, which take turns at barriers and shuffles.
#pragma once
#include <setjmp.h>
#include <time.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
inline Index threadIdx, blockIdx, blockDim, gridDim;
alignas(128) inline float4 shared_memory[8192];
using std::max, std::min;

namespace emulate {

struct Barrier { unsigned waiting = 0, generation = 0; };
struct Fiber { jmp_buf resume; bool finished; std::vector<std::pair<void*, const void*>> copies; };
inline std::vector<Fiber> fibers(1024);
inline jmp_buf scheduler;
inline Barrier block_barrier, warp_barriers[32];
inline unsigned exchange[1024];
inline const std::function<void()>* body;

inline void yield() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void meet(Barrier& barrier, unsigned count) {
    const unsigned generation = barrier.generation;
    if (++barrier.waiting == count) barrier.waiting = 0, ++barrier.generation;
    while (barrier.generation == generation) yield();
}

inline void fiber_main() {
    for (;;) {
        fibers[threadIdx.x].finished = true;
        yield();
        (*body)();
    }
}

inline void run(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
    static unsigned created = 0;
    for (; created < threads; ++created) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {malloc(1 << 17), 0, 1 << 17};
        makecontext(&context, fiber_main, 0);
        threadIdx.x = created;
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    body = &kernel, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        std::memset(shared_memory, 0xFF, sizeof shared_memory);  // NaNs show a read of what nothing wrote
        for (unsigned i = 0; i < threads; ++i) fibers[i].finished = false;
        while (!std::all_of(&fibers[0], &fibers[0] + threads, [](const Fiber& fiber) { return fiber.finished; }))
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
                if (!fibers[threadIdx.x].finished && !_setjmp(scheduler)) _longjmp(fibers[threadIdx.x].resume, 1);
    }
}

}  // namespace emulate

template <class To, class From>
To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline void __syncthreads() { emulate::meet(emulate::block_barrier, blockDim.x); }
inline void __syncwarp() { emulate::meet(emulate::warp_barriers[threadIdx.x / 32], 32); }
inline void __threadfence() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) {
    emulate::exchange[threadIdx.x] = same_bits<unsigned>(value);
    __syncwarp();
    value = same_bits<T>(emulate::exchange[threadIdx.x / 32 * 32 + lane]);
    __syncwarp();
    return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance); }

// An asynchronous copy lands as late as it may, and spoils its target at once.
inline void start_copy(unsigned char* shared, const unsigned char* global, bool is_wanted) {
    if (!is_wanted) return;
    if ((size_t(shared) | size_t(global)) % 16) abort();
    std::memset(shared, 0xA5, 16);
    emulate::fibers[threadIdx.x].copies.emplace_back(shared, global);
}
inline void finish_copies() {
    for (const auto& [shared, global] : std::exchange(emulate::fibers[threadIdx.x].copies, {})) std::memcpy(shared, global, 16);
}
inline void prefetch(const void*) {}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(mask, value, distance);
    return value;
}

inline int __reduce_max_sync(unsigned mask, int value) {
    for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(mask, value, distance));
    return value;
}

inline bool __syncthreads_and(bool value) {
    emulate::exchange[threadIdx.x] = value;
    __syncthreads();
    value = !std::count(emulate::exchange, emulate::exchange + blockDim.x, 0u);
    __syncthreads();
    return value;
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcv(const T* address) { return *address; }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned value) { return same_bits<float>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rz(float a, float b) {
    const float sum = a + b;
    return std::abs(sum) > std::abs(double(a) + b) ? std::nextafter(sum, 0.0f) : sum;
}
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
#define __log2f log2f
#define __sincosf sincosf
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (((unsigned long long)y << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
inline void sincospif(float x, float* sine, float* cosine) { *sine = std::sin(M_PI * x), *cosine = std::cos(M_PI * x); }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return __sync_fetch_and_add(address, value); }
inline unsigned atomicInc(unsigned* address, unsigned last) { return std::exchange(*address, *address >= last ? 0 : *address + 1); }
inline unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value) {
    return __sync_val_compare_and_swap(address, expected, value);
}
inline unsigned long long gpu_clock_ns() {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}
