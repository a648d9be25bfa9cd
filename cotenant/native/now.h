// The host's clock.
#pragma once
#include <time.h>

#include <cstdint>

namespace cotenant {

inline int64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace cotenant
