// How this process is to share the GPU. tenants/preload.py puts it into the environment, and link.cpp reads it.
#pragma once

namespace cotenant {

struct SharingConfig {
    bool is_gated, has_flags;
    int sm_step;

    static const SharingConfig& get();
};

}  // namespace cotenant
