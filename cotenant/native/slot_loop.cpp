#include "slot_loop.h"

namespace cotenant {
namespace {

constexpr int64_t kSuspectNs = 20'000'000;     // after this long, the driver is asked whether a slot has failed
constexpr int64_t kSleepMarginNs = 3'000'000;  // a sleep can overrun, so the last stretch is spun

}  // namespace

SlotLoop::SlotLoop(uintptr_t context, uintptr_t timetable, uintptr_t claims, HoldTable holds, std::vector<Tier> tiers,
                   std::vector<InFlightSlot> in_flight, Rings rings)
    : context_(CUcontext(context)), tiers_(tiers), rings_(rings),
      scheduler_(*reinterpret_cast<Timetable*>(timetable), *reinterpret_cast<const Claims*>(claims), holds, tiers,
                 in_flight, SlotScheduler::Polling::kSpins),
      spans_(rings.depth, kNoSpan) {}

SlotTiming SlotLoop::timing(const Pace& pace, int64_t arrival_ns) const {
    return {pace.slot_ns, pace.lease_ns, pace.drain_ns, forced_idle_ns_.load(std::memory_order_relaxed), arrival_ns};
}

void SlotLoop::announce(int64_t slot, bool has_work, int64_t release_ns, SlotTiming timing) {
    span(slot) = scheduler_.announce(record(slot), has_work ? counts(slot) : nullptr, release_ns, timing, [] {});
}

// Sizes and announces the slots before `end` that have been fed.
void SlotLoop::plan(int64_t end, const Pace& pace) {
    end = std::min({end, fed_.load(std::memory_order_acquire), stop_.load(std::memory_order_acquire)});
    for (planned_ = std::max(planned_, next_); planned_ < end; ++planned_) {
        const bool has_work = record(planned_).status != kIdle;
        record(planned_).input_us = 0;
        if (sizer_ && has_work) scheduler_.size(record(planned_), counts(planned_));
        announce(planned_, has_work, epoch_ns_ + planned_ * pace.slot_ns, timing(pace, 0));
    }
}

// Launches a batch whose descriptor is in the mailbox already.
void SlotLoop::launch(int index, const Batch& batch, int64_t begin_ns) {
    Record& entry = record(batch.slot);
    // Work that was not expected has no counts, and its time says nothing of the sizer's predictions.
    const uint32_t* sized = sizer_ && sizer_->of(counts(batch.slot)).has_work() ? counts(batch.slot) : nullptr;
    const SlotLaunch work{batch.slot, batch.release_ns, sized, &entry, span(batch.slot), batch.results, batch.is_last};
    const size_t tier = scheduler_.take_tier(entry, work.span);
    scheduler_.begin(index, work, tier, begin_ns, [&] {
        CHECKED(cuGraphLaunch, CUgraphExec(tiers_[tier].graphs[index]), CUstream(tiers_[tier].stream));
        entry.launch_us = std::max(entry.launch_us, microseconds(now_ns() - begin_ns));
        if (batch.is_last) scheduler_.signal_end(work.span, CUstream(tiers_[tier].stream));
    });
}

void SlotLoop::launch_from_ring(int index, int64_t slot, int64_t release_ns) {
    const int64_t begin_ns = now_ns(), place = slot % rings_.depth, words = rings_.descriptor_words;
    std::copy_n(rings_.descriptors + place * words, words, descriptor(index));
    launch(index, {slot, release_ns, uintptr_t(rings_.results + place * rings_.result_bytes), true}, begin_ns);
}

bool SlotLoop::poll(int index) {
    return scheduler_.poll(index, [&](int64_t waited_ns) {
        if (waited_ns > kSuspectNs) is_finished(CUstream(tiers_[scheduler_.in_flight(index).tier_index].stream));
    });
}

// Records the slots that have finished, and returns whether any is still in flight.
bool SlotLoop::collect() {
    int64_t oldest = next_;
    bool any_busy = false;
    for (int index = 0; index < kMaxInFlight; ++index) {
        if (!is_busy(index)) continue;
        const int64_t slot = scheduler_.in_flight(index).launch.slot;
        if (poll(index)) record(slot).status = kDone;
        else oldest = std::min(oldest, slot), any_busy = true;
    }
    if (oldest != done_.load(std::memory_order_relaxed)) done_.store(oldest, std::memory_order_release);
    return any_busy;
}

// Successive calls take the in-flight slots in turn, so that each one's graph is warmed up.
double SlotLoop::measure_us(int64_t tier) {
    CHECKED(cuCtxSetCurrent, context_);
    sizer_.reset(), scheduler_.sizer = nullptr;
    record(0) = {}, span(0) = kNoSpan;
    record(0).planned_tier = uint32_t(tier);
    launch_from_ring(int(num_measured_++ % kMaxInFlight), 0, now_ns());
    while (collect()) {
    }
    return record(0).gpu_us;
}

void SlotLoop::reset(std::optional<Sizer> sizer) {
    sizer_ = std::move(sizer);
    scheduler_.sizer = sizer_ ? &*sizer_ : nullptr;
    scheduler_.forget_corrections();
    next_ = planned_ = 0;
    fed_ = 0, done_ = 0, forced_idle_ns_ = 0, stop_ = INT64_MAX;
}

void SlotLoop::begin(const Pace& pace) {
    CHECKED(cuCtxSetCurrent, context_);
    scheduler_.holds.set_notice(pace.lookahead * pace.slot_ns);
    scheduler_.publish_limits();
    scheduler_.wait_for_room();
    epoch_ns_ = now_ns() + pace.start_in_ns + pace.lookahead * pace.slot_ns;
}

void SlotLoop::run(const Pace& pace) {
    begin(pace);
    // The slots before 0 only look ahead.
    for (int64_t slot = -pace.lookahead; slot < stop_.load(std::memory_order_acquire); ++slot) {
        const int64_t release_ns = epoch_ns_ + slot * pace.slot_ns;
        for (int64_t left = 1; left > 0;) {
            const bool busy = collect();
            left = release_ns - now_ns();
            if (!busy && left > kSleepMarginNs) {
                const timespec nap{0, std::min<int64_t>(left - kSleepMarginNs, 100'000'000)};
                nanosleep(&nap, nullptr);
            }
        }
        if (slot >= 0) {
            int index = 0;
            while (index < kMaxInFlight && is_busy(index)) ++index;
            // A slot stays kSkipped if too many are in flight, or if Python fed it too late to be planned.
            const bool has_work = slot < planned_ && record(slot).status != kIdle;
            if (has_work && index < kMaxInFlight) launch_from_ring(index, slot, release_ns);
            else if (has_work) scheduler_.withdraw(span(slot));
            next_ = slot + 1;
        }
        plan(slot + 1 + pace.lookahead, pace);
    }
    while (collect()) {
    }
    scheduler_.end_run();
}

}  // namespace cotenant
