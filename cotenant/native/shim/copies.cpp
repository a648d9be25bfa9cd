#include "copies.h"

namespace cotenant {
namespace {

constexpr uint64_t kBytesPerBlock = 4096;
constexpr uint64_t kSmallBytes = 256 << 10;  // up to here, the time depends little on the partition
constexpr int64_t kLatencyNs = 3'000, kBytesPerNs = 500, kHostBytesPerNs = 20;  // guesses, until one has been timed

Launch sized(Function& function, uint64_t size_bytes, int64_t bytes_per_ns, std::function<CUresult(CUstream)> issue) {
    return {&function,
            {1, 1 + size_bytes / kBytesPerBlock},
            mixed(mixed(uint64_t(&function), coarse(size_bytes / kBytesPerBlock)), uint64_t(bytes_per_ns)),
            [issue = std::move(issue)](const Target& target) { return issue(target.stream); },
            kLatencyNs + int64_t(size_bytes) / bytes_per_ns,
            size_bytes <= kSmallBytes};
}

CUresult issue_memset(const CUDA_MEMSET_NODE_PARAMS& set, CUstream stream) {
    const auto [to, pitch, value, size, width, height] = set;
    if (height <= 1)
        return size == 1   ? REAL(cuMemsetD8Async)(to, value, width, stream)
               : size == 2 ? REAL(cuMemsetD16Async)(to, value, width, stream)
                           : REAL(cuMemsetD32Async)(to, value, width, stream);
    return size == 1   ? REAL(cuMemsetD2D8Async)(to, pitch, value, width, height, stream)
           : size == 2 ? REAL(cuMemsetD2D16Async)(to, pitch, value, width, height, stream)
                       : REAL(cuMemsetD2D32Async)(to, pitch, value, width, height, stream);
}

}  // namespace

Memory memory_at(CUdeviceptr address) {
    unsigned type = 0;
    if (REAL(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)) return Memory::kPageable;
    return type == CU_MEMORYTYPE_DEVICE ? Memory::kDevice
           : type == CU_MEMORYTYPE_HOST ? Memory::kPinned
                                        : Memory::kPageable;
}

Launch memset_launch(const CUDA_MEMSET_NODE_PARAMS& set) {
    static Function& function = *new Function{"memset"};
    const uint64_t size_bytes = set.elementSize * set.width * std::max<size_t>(set.height, 1);
    return sized(function, size_bytes, kBytesPerNs, [=](CUstream stream) { return issue_memset(set, stream); });
}

Launch copy_launch(uint64_t size_bytes, bool is_within_gpu, std::function<CUresult(CUstream)> issue) {
    static Function& function = *new Function{"memcpy"};
    return sized(function, size_bytes, is_within_gpu ? kBytesPerNs : kHostBytesPerNs, std::move(issue));
}

// A node that was captured from a plain copy has no pitch.
Launch copy_launch(const CUDA_MEMCPY3D& copy) {
    const bool is_from_host = copy.srcMemoryType == CU_MEMORYTYPE_HOST,
               is_to_host = copy.dstMemoryType == CU_MEMORYTYPE_HOST;
    return copy_launch(
        copy.WidthInBytes * copy.Height * copy.Depth, !is_from_host && !is_to_host, [=](CUstream stream) {
            if (copy.Height != 1 || copy.Depth != 1 || copy.srcY || copy.srcZ || copy.dstY || copy.dstZ ||
                copy.srcMemoryType == CU_MEMORYTYPE_ARRAY || copy.dstMemoryType == CU_MEMORYTYPE_ARRAY)
                return REAL(cuMemcpy3DAsync)(&copy, stream);
            const CUdeviceptr from = is_from_host ? CUdeviceptr(copy.srcHost) : copy.srcDevice;
            const CUdeviceptr to = is_to_host ? CUdeviceptr(copy.dstHost) : copy.dstDevice;
            return REAL(cuMemcpyAsync)(to + copy.dstXInBytes, from + copy.srcXInBytes, copy.WidthInBytes, stream);
        });
}

}  // namespace cotenant
