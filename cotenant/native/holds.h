// The radio's side of the hold table, which the gates read. hbm_guard/holds.py gives its layout.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>

#include "driver.h"

namespace cotenant {

constexpr uint32_t kHoldRing = 32;
constexpr uint64_t kHoldHeaderBytes = 128;
constexpr int kHoldTierShift = 22;  // a hold's expected length has the bits below its tier

// Offsets in the table.
enum HoldWord : uint64_t { kReleased = 0, kTrust = 4, kPublished = 8, kFlags = 16, kEnded = 1024 };

// Returns the offset of the word that gets a span's signal.
inline uint64_t ended_offset(int64_t span) { return kEnded + 4 * (uint64_t(span) % kHoldRing); }

// Writes on a `stream` that has no other work, to a `table` that starts empty. All host times are of one clock.
class HoldTable {
public:
    HoldTable(uintptr_t stream, uintptr_t table) : stream_(CUstream(stream)), table_(table) {}

    uintptr_t address() const { return table_; }

    // Sets how long a gate may trust its last look at the table, so that it sees each hold before that begins.
    void set_notice(int64_t notice_ns) const { write32(kTrust, uint32_t(notice_ns / 2)); }

    // Notes which leases have run out, and returns how many have not. No kernel releases forced idle time or the
    // hold of a skipped slot, so the next `append` tells the gates which holds they can pass over.
    uint32_t expire(int64_t now_ns) {
        while (last_expired_ != last_ && ends_ns_[(last_expired_ + 1) % kHoldRing] <= now_ns) ++last_expired_;
        return last_ - last_expired_;
    }

    // Publishes a hold, whose start is given on both clocks. Returns its number, which is never 0. Gates ignore it in a
    // kernel that runs on any SM of `tier`, which the radio may need to release it.
    uint32_t append(int64_t start_ns, int64_t gpu_start_ns, int64_t lease_ns, int64_t expected_ns, int64_t tier) {
        if (!++last_) ends_ns_[last_++] = 0;
        ends_ns_[last_ % kHoldRing] = start_ns + lease_ns;
        const uint64_t entry = kHoldHeaderBytes + 16 * (last_ % kHoldRing);
        write64(entry, gpu_start_ns);
        expected_ns = std::min({expected_ns, lease_ns, (int64_t(1) << kHoldTierShift) - 1});
        write64(entry + 8, uint64_t(tier << kHoldTierShift | expected_ns) << 32 | lease_ns);
        write64(kPublished, uint64_t(last_expired_) << 32 | last_);
        return last_;
    }

    // Writes a span's signal once the work on `stream` has ended. With no stream, it writes at once.
    void signal_end(int64_t span, uint32_t signal, CUstream stream) const {
        check(write32_(stream ? stream : stream_, table_ + ended_offset(span), signal, 0), kWrite);
    }

    // For a radio whose kernels release no hold. Gates compare the counters modulo 2^32, so none may fall far behind.
    void release_expired() const { write32(kReleased, last_expired_); }

    // Empties the table, in an order in which no gate that is reading it sees an open hold.
    void clear() const { write64(kPublished, 0), write32(kReleased, 0); }

private:
    static constexpr const char* kWrite = "cuStreamWriteValue";

    void write32(uint64_t at, uint32_t value) const { check(write32_(stream_, table_ + at, value, 0), kWrite); }
    void write64(uint64_t at, uint64_t value) const { check(write64_(stream_, table_ + at, value, 0), kWrite); }

    // These are looked up now, and not during a slot.
    decltype(&cuStreamWriteValue32) write32_ = REAL(cuStreamWriteValue32);
    decltype(&cuStreamWriteValue64) write64_ = REAL(cuStreamWriteValue64);
    CUstream stream_;
    uintptr_t table_;
    uint32_t last_ = 0, last_expired_ = 0;
    std::array<int64_t, kHoldRing> ends_ns_{};
};

}  // namespace cotenant
