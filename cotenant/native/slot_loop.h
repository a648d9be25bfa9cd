// The loop that runs a Python workload's slots: it calls the SlotScheduler, and launches one prepared graph per slot.
// While it runs it never allocates, and never needs the GIL.
#pragma once
#include <atomic>

#include "slot_scheduler.h"
#include "source.h"

namespace cotenant {

constexpr int kMaxInFlight = 3;

struct Tier {
    int64_t num_sms;
    uintptr_t stream;
    std::array<uintptr_t, kMaxInFlight> graphs;  // by in-flight slot
};

// Four rings that Python owns, each `depth` slots long.
// Python sets a record's status to kIdle or kSkipped when it feeds the slot.
struct Rings {
    Record* records;
    uint32_t *counts, *descriptors;
    uint8_t* results;
    size_t depth, num_kinds, descriptor_words, result_bytes;
};

struct Pace {
    int64_t slot_ns;
    int64_t lookahead;           // slots by which a slot is announced early
    int64_t lease_ns, drain_ns;  // as in SlotTiming
    int64_t start_in_ns;         // lets the co-tenant make room for the first slots
};

class SlotLoop {
public:
    // `tiers` rise to the whole card. There are kMaxInFlight `in_flight`. Python owns all the memory.
    SlotLoop(uintptr_t context, uintptr_t timetable, uintptr_t claims, HoldTable holds, std::vector<Tier> tiers,
             std::vector<InFlightSlot> in_flight, Rings rings);

    // Runs the slot in the ring's first place now, alone, and returns its GPU time.
    double measure_us(int64_t tier);

    // Prepares a run. With no sizer, each record comes with its planned_tier and hold.
    void reset(std::optional<Sizer> sizer);
    // Runs the slots that are fed, on the slot clock.
    void run(const Pace& pace);
    // Starts the clock, once the co-tenants have made room. Call it before `follow`.
    void begin(const Pace& pace);
    // Launches a source's work as it becomes ready, a batch at a time. Feeding only frees the records.
    void follow(const Pace& pace, Source& source);

    // Any thread may call these during a run.
    void feed(int64_t end) { fed_.store(end, std::memory_order_release); }
    void stop_at(int64_t end) { stop_.store(end, std::memory_order_release); }
    void set_forced_idle(int64_t ns) { forced_idle_ns_.store(ns, std::memory_order_relaxed); }
    int64_t done() const { return done_.load(std::memory_order_acquire); }
    // Call this after a run.
    const SlotScheduler& scheduler() const { return scheduler_; }

private:
    Record& record(int64_t slot) const { return rings_.records[slot % rings_.depth]; }
    uint32_t* counts(int64_t slot) const { return rings_.counts + slot % rings_.depth * rings_.num_kinds; }
    bool is_busy(int index) const { return scheduler_.in_flight(index).is_busy; }
    uint32_t* descriptor(int index) const {
        return reinterpret_cast<uint32_t*>(scheduler_.in_flight(index).mailbox + 1);
    }
    int64_t& span(int64_t slot) { return spans_[slot % rings_.depth]; }

    SlotTiming timing(const Pace& pace, int64_t arrival_ns) const;
    void announce(int64_t slot, bool has_work, int64_t release_ns, SlotTiming timing);
    void plan(int64_t end, const Pace& pace);
    void plan_expected(int64_t until_slot, const Pace& pace, const Source& source);
    void launch(int index, const Batch& batch, int64_t begin_ns);
    void launch_from_ring(int index, int64_t slot, int64_t release_ns);
    bool poll(int index);
    bool collect();

    const CUcontext context_;
    const std::vector<Tier> tiers_;
    const Rings rings_;
    SlotScheduler scheduler_;
    std::optional<Sizer> sizer_;
    std::vector<int64_t> spans_;  // a ring like the others
    int64_t epoch_ns_ = 0;        // the release time of slot 0
    int64_t next_ = 0, planned_ = 0, num_measured_ = 0;
    std::atomic<int64_t> fed_{0}, stop_{0}, done_{0}, forced_idle_ns_{0};
};

}  // namespace cotenant
