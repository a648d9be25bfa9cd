// The L1's link to the host: a socket for the set-up, and then shared memory. host/l1/link.py is the other side.
#pragma once
#include <unistd.h>

#include <array>
#include <string>
#include <utility>

#include "cotenant.h"
#include "cotenant/native/slot_scheduler.h"

namespace cotenant::l1 {

constexpr int kProtocol = 2;
constexpr int64_t kEntries = 8192;

// A finished or skipped slot, as the host reads it. `own_us` is its latency without its wait for the slot before.
struct Entry {
    int64_t order;
    float own_us;
    uint32_t is_short_notice, counts[COTENANT_MAX_KINDS];
    Record record;
};

// An order is the host's fixed choice, used in place of the sizer's. Its bits are a tier, a hold and a serial number.
inline Choice choice_of(int64_t order) { return {order & 0xFFFF, bool(order >> 16 & 1)}; }

struct Shared {
    // The host writes these. An order of 0 is none.
    int64_t order, lease_ns, drain_ns, forced_idle_ns;
    // The L1 writes the rest.
    alignas(64) int64_t announced;
    int64_t written, is_drained, comparisons;
    double elasticity, hold_cost;
    alignas(64) Entry entries[kEntries];
};

class File {
public:
    explicit File(int descriptor = -1) : descriptor_(descriptor) {}
    File(File&& other) : descriptor_(std::exchange(other.descriptor_, -1)) {}
    File& operator=(File&& other) { return std::swap(descriptor_, other.descriptor_), *this; }
    ~File() {
        if (descriptor_ >= 0) close(descriptor_);
    }
    int get() const { return descriptor_; }

private:
    int descriptor_;
};

// A message is a letter, then its content.
struct Message {
    char type = 0;  // 0 when the host has gone
    std::string content;
    std::array<File, 3> files;
};

class Link {
public:
    // Connects, declares the L1, and takes the host's welcome.
    explicit Link(const cotenant_config& config);

    void send(const std::string& json) const;
    // Returns the next message. It waits without end if `timeout_ms` is negative.
    Message receive(int timeout_ms) const;
    // Returns the next message of the set-up. It throws if the host refuses, stays silent or has ended.
    Message expect() const;
    // Ends a `receive` in another thread.
    void interrupt() const;

    std::string uuid, mps_pipes;
    File timetable, holds, shared;

private:
    File socket_;
};

}  // namespace cotenant::l1
