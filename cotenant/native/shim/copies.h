// Memsets and copies as launches. The driver runs those within the GPU as kernels, so they are placed like any.
#pragma once
#include "cotenant/native/dispatch/launch.h"

namespace cotenant {

enum class Memory { kPageable, kPinned, kDevice };

Memory memory_at(CUdeviceptr address);

Launch memset_launch(const CUDA_MEMSET_NODE_PARAMS& set);
// `issue` makes a copy of this size on the stream that it is given.
Launch copy_launch(uint64_t size_bytes, bool is_within_gpu, std::function<CUresult(CUstream)> issue);
// That of a graph's node.
Launch copy_launch(const CUDA_MEMCPY3D& copy);

}  // namespace cotenant
