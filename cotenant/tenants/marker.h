// The argument of marker.cu, which native/dispatch/timeline.cpp launches.
#pragma once

namespace cotenant {

// When a marker began and ended, on the GPU's clock. It lies in host memory, and is zero until then.
struct Stamp {
    unsigned long long arrived_ns, left_ns;
};

// The marker ends once `*word - value < window`, modulo 2^32, or at `until_ns`. With no word, it does not wait.
struct Condition {
    const unsigned* word;
    unsigned value, window;
    unsigned long long until_ns;
};

struct Marker {
    Stamp* stamp;         // may be null
    unsigned* tier_word;  // the process's `cotenant_tier`, which gates read; may be null
    unsigned tier;
    Condition condition;
};

constexpr unsigned long long kMaxMarkerWaitNs = 4'000'000;

}  // namespace cotenant
