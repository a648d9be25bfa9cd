#include "slots.h"

namespace cotenant::l1 {
namespace {

using std::to_string;

constexpr int64_t kSuspectNs = 100'000'000;  // after this long, the driver is asked whether a slot has failed
constexpr int kClockSamples = 41;

}  // namespace

Slots::Slots(const cotenant_config& config, const Link& link, const Card& card)
    : card_(card), shared_(map_shared<Shared>(link.shared.get(), 0, cleanup_)),
      scheduler_(map_shared<Timetable>(link.timetable.get(), 0, cleanup_),
                 map_shared<const Claims>(link.timetable.get(), claims_offset(), cleanup_),
                 {uintptr_t(card.hold_stream), card.holds}, card.tiers, card.in_flight,
                 SlotScheduler::Polling::kAtWill),
      slot_ns_(config.slot_ns), notice_ns_(config.lookahead_slots * config.slot_ns) {
    for (uint32_t kind = 0; kind < config.num_kinds; ++kind) max_counts_.push_back(config.kinds[kind].max_count);
    clear_holds();
    scheduler_.holds.set_notice(notice_ns_);
    compare_clocks();
    card_.drain();
}

Slots::~Slots() {
    try {
        card_.drain();
        for (Slot& slot : slots_)  // what was announced for later is not a miss
            if (slot.stage == Stage::kAnnounced) slot.stage = Stage::kPassed, slot.entry.record.status = kIdle;
            else if (slot.stage == Stage::kBegun) slot.stage = Stage::kPassed;
        collect();
        clear_holds();
        card_.drain();
        SharedMemory::store(shared_.is_drained, 1);
    } catch (const std::exception&) {  // the holds then run out by themselves, and the host takes it for a fault
    }
    scheduler_.end_run();
}

void Slots::clear_holds() {
    card_.ensure_context();
    scheduler_.holds.clear();
}

// Runs empty slots to map the GPU's clock. It starts with one on every tier, as a first launch is slow.
void Slots::compare_clocks() {
    const SlotLaunch empty{0, 0, nullptr, &slots_[0].entry.record};
    for (size_t run = 0; run < card_.tiers.size() + kClockSamples; ++run) {
        const size_t tier = run < card_.tiers.size() ? run : 0;
        scheduler_.begin(0, empty, tier, now_ns(), [&] { card_.begin(0, card_.tiers[tier]); });
        card_.end(0, card_.tiers[tier]);
        while (!poll(0)) {
        }
    }
}

void Slots::offer(std::string_view sizer) {
    offered_ = std::make_unique<Sizer>(sizer);
    is_offered_.store(true, std::memory_order_release);
}

// Follows the host's order, or its sizer. The host clears the limits after a stall, so they are published again.
void Slots::follow_host() {
    const int64_t before = order_;
    Sizer*& sizer = scheduler_.sizer;
    if (const int64_t order = SharedMemory::load(shared_.order)) order_ = order, sizer = nullptr;
    else if (is_offered_.load(std::memory_order_acquire)) order_ = 0, sizer = offered_.get();
    if (order_ != before || !scheduler_.worst_tier()) scheduler_.publish_limits(choice_of(order_).tier);
    const Response response = scheduler_.response();
    shared_.elasticity = response.elasticity, shared_.hold_cost = response.hold_cost;
    shared_.comparisons = scheduler_.comparisons();
}

void Slots::wait_for_room() {
    follow_host();
    scheduler_.wait_for_room();
}

int64_t Slots::announce(int64_t release_ns, const uint32_t* counts) {
    const int64_t now = now_ns();
    if (release_ns <= 0 || release_ns < last_release_ns_ || release_ns - now > kMostAhead * slot_ns_)
        throw Error("release_ns is " + to_string(release_ns) + " and CLOCK_MONOTONIC is " + to_string(now) +
                    ": a slot must come after the last one, and within " + to_string(kMostAhead) + " slots from now");
    if (!counts) throw Error("counts is NULL");
    for (size_t kind = 0; kind < max_counts_.size(); ++kind)
        if (counts[kind] > max_counts_[kind])
            throw Error("counts[" + to_string(kind) + "] is " + to_string(counts[kind]) + ", above its max_count of " +
                        to_string(max_counts_[kind]));
    Slot& slot = slots_[announced_ % kDepth];
    if (slot.stage == Stage::kAnnounced && slot.release_ns < now) skip(slot);
    collect();
    if (announced_ - written_ == kDepth)
        throw Error("slot " + to_string(written_) + " has not finished, and " + to_string(kDepth) +
                    " may be open at once");
    follow_host();
    slot = {};
    slot.release_ns = last_release_ns_ = release_ns, slot.entry.order = order_;
    std::copy_n(counts, max_counts_.size(), slot.entry.counts);
    Record& record = slot.entry.record;
    const bool has_work = std::any_of(counts, counts + max_counts_.size(), [](uint32_t count) { return count; });
    if (has_work && scheduler_.sizer) scheduler_.size(record, counts);
    else if (has_work) record.planned_tier = uint32_t(choice_of(order_).tier), record.hold = choice_of(order_).hold;
    const SlotTiming timing{slot_ns_, shared_.lease_ns, shared_.drain_ns, SharedMemory::load(shared_.forced_idle_ns)};
    slot.span = scheduler_.announce(record, has_work ? counts : nullptr, release_ns, timing, [&] {
        slot.entry.is_short_notice = record.hold && release_ns - now_ns() < notice_ns_ / 2;
        card_.ensure_context();
    });
    if (has_work) slot.stage = Stage::kAnnounced, record.status = kSkipped;
    SharedMemory::store(shared_.announced, ++announced_);
    return announced_ - 1;
}

void Slots::skip(Slot& slot) {
    slot.stage = Stage::kPassed;
    card_.ensure_context();
    scheduler_.withdraw(slot.span);
}

Slots::Slot& Slots::at(int64_t number, Stage stage) {
    if (number < 0 || number >= announced_) throw Error("slot " + to_string(number) + " was never announced");
    Slot& slot = slots_[number % kDepth];
    const Stage found = number < written_ ? Stage::kPassed : slot.stage;
    constexpr const char* kWords[] = {"has no work, was skipped or is over", "has not begun",
                                      "has begun, and not ended", "has ended"};
    if (found != stage) throw Error("slot " + to_string(number) + " " + kWords[int(found)]);
    return slot;
}

const cotenant_tier& Slots::begin(int64_t number) {
    Slot& slot = at(number, Stage::kAnnounced);
    const int64_t begin_ns = now_ns();
    for (int64_t earlier = written_; earlier < number; ++earlier)
        if (Slot& each = slots_[earlier % kDepth]; each.stage == Stage::kAnnounced) skip(each);
    collect();
    Entry& entry = slot.entry;
    const uint32_t* counts = entry.order ? nullptr : entry.counts;
    const SlotLaunch launch{number, std::min(slot.release_ns, begin_ns), counts, &entry.record, slot.span};
    const size_t index = number % kDepth, tier = scheduler_.take_tier(entry.record, slot.span);
    scheduler_.begin(index, launch, tier, begin_ns, [&] { card_.begin(index, card_.tiers[tier]); });
    slot.stage = Stage::kBegun;
    return card_.tiers[tier];
}

void Slots::end_hold(int64_t number) {
    at(number, Stage::kBegun);
    card_.end_hold(number % kDepth, tier_of(number % kDepth));
}

void Slots::end(int64_t number) {
    Slot& slot = at(number, Stage::kBegun);
    const size_t index = number % kDepth;
    card_.end(index, tier_of(index));
    scheduler_.signal_end(slot.span, tier_of(index).streams[0]);
    slot.stage = Stage::kEnded;
    slot.entry.record.launch_us = microseconds(now_ns() - scheduler_.in_flight(index).begin_ns);
}

// Returns whether the slot's last kernel has reported, and then completes its entry.
bool Slots::poll(size_t index) {
    const int64_t previous_ns = scheduler_.last_seen_ns();
    const auto check_stream = [&](int64_t waited_ns) {
        if (waited_ns > kSuspectNs) card_.is_idle(tier_of(index).streams[0]);
    };
    if (!scheduler_.poll(index, check_stream)) return false;
    Entry& entry = slots_[index].entry;
    const float since_previous_us = microseconds(scheduler_.last_seen_ns() - previous_ns);
    entry.own_us = std::max(entry.record.gpu_us, std::min(entry.record.latency_us, since_previous_us));
    entry.record.status = kDone, slots_[index].stage = Stage::kPassed;
    return true;
}

// Hands the host the slots that have passed, in order.
void Slots::collect() {
    for (int64_t number = written_; number < announced_; ++number) {
        Slot& slot = slots_[number % kDepth];
        if (slot.stage == Stage::kEnded) poll(number % kDepth);
        if (number != written_ || slot.stage != Stage::kPassed) continue;
        shared_.entries[written_ % kEntries] = slot.entry;
        SharedMemory::store(shared_.written, ++written_);
    }
}

bool Slots::is_done(int64_t number) {
    collect();
    if (number >= 0 && (number < written_ || (number < announced_ && slots_[number % kDepth].stage == Stage::kPassed)))
        return true;
    at(number, Stage::kEnded);
    return false;
}

}  // namespace cotenant::l1
