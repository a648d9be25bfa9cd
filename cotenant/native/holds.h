// The radio's side of the table of holds, which the gates read (hbm_guard/holds.py).
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>

#include "driver.h"
#include "now.h"

namespace cotenant {

constexpr uint32_t kHoldRing = 32;
constexpr uint64_t kHoldHeaderBytes = 128;

// Writes on a `stream` that has no other work, to a `table` that starts empty.
class HoldTable {
public:
    HoldTable(uintptr_t stream, uintptr_t table) : stream_(stream), table_(table) {}

    // A gate that has just looked must look again before a hold that it could not yet see begins.
    void set_notice(int64_t notice_ns) const { write32_(stream_, table_ + 4, uint32_t(notice_ns / 2), 0); }

    // The start is given on both clocks. Returns the hold's number, which is never 0.
    uint32_t append(int64_t start_ns, int64_t gpu_start_ns, int64_t lease_ns, int64_t expected_ns) {
        // No kernel releases a rest or the hold of a skipped slot, so the gates are told which they can pass over.
        for (const int64_t now = now_ns(); last_expired_ != last_; ++last_expired_)
            if (ends_ns_[(last_expired_ + 1) % kHoldRing] > now) break;
        if (!++last_) ends_ns_[last_++] = 0;
        ends_ns_[last_ % kHoldRing] = start_ns + lease_ns;
        const uintptr_t entry = table_ + kHoldHeaderBytes + 16 * (last_ % kHoldRing);
        write64_(stream_, entry, gpu_start_ns, 0);
        write64_(stream_, entry + 8, std::min(expected_ns, lease_ns) << 32 | lease_ns, 0);
        write64_(stream_, table_ + 8, uint64_t(last_expired_) << 32 | last_, 0);
        return last_;
    }

private:
    DriverCall<uintptr_t, uint64_t, uint32_t, unsigned> write32_{"cuStreamWriteValue32_v2"};
    DriverCall<uintptr_t, uint64_t, uint64_t, unsigned> write64_{"cuStreamWriteValue64_v2"};
    uintptr_t stream_, table_;
    uint32_t last_ = 0, last_expired_ = 0;
    std::array<int64_t, kHoldRing> ends_ns_{};
};

}  // namespace cotenant
