// The steps of a slot that every radio shares: `size`, `announce`, `take_tier`, `begin` and `signal_end`, then `poll`.
// The slot clock (slot_loop.cpp), packet arrival (follow.cpp) and cotenant.h (l1/slots.cpp) decide when to take each
// step, and launch the work. After its set-up, the scheduler allocates only to throw.
// A slot may have work of a second deadline class, which takes the same steps with its own sizer, record and span.
#pragma once
#include "clock_map.h"
#include "drift.h"
#include "holds.h"
#include "sizer.h"
#include "slot_io.h"
#include "timetable.h"

namespace cotenant {

constexpr int64_t kSlotTimeoutNs = 10'000'000'000;
constexpr int64_t kNoSpan = -1;

inline float microseconds(int64_t ns) { return float(double(ns) * 1e-3); }

enum Status : uint32_t { kIdle, kSkipped, kDone, kLost };
// Why no choice met the deadline: by the profile itself, or only with the drift.
enum Overload : uint32_t { kNone, kLoad, kDrift };

// RECORD_DTYPE in scheduler/slots.py. The scheduler's caller sets the status. `relief` is a negative drift.
struct Record {
    uint32_t status, planned_tier, tier, hold, claimed_tier, overload;
    float predicted_us, latency_us, gpu_us, critical_us, late_us, launch_us, drift, relief, input_us;
    float started_us;  // from the release to the first kernel
    int64_t release_ns, hold_start_ns;  // on the host's clock, or 0
};

enum DeadlineClass : size_t { kFirst, kSecond };

// One launch of a slot's work. The caller keeps the counts and the record until it has finished.
struct SlotLaunch {
    int64_t slot, release_ns;
    const uint32_t* counts;  // null if the sizer did not size the slot
    Record* record;
    int64_t span = kNoSpan;
    uintptr_t results = 0;
    bool is_last = true;  // only a slot's last launch releases its hold, and ends its span
    DeadlineClass deadline_class = kFirst;
    double wait_us = 0;  // that of the `Window` which it was sized for
};

struct SlotTiming {
    int64_t slot_ns;
    int64_t lease_ns;        // how long after the slot's release its hold runs out, if the slot does not end
    int64_t drain_ns;        // how long before the release a hold starts, so that the co-tenant's traffic has drained
    int64_t forced_idle_ns;  // how long the co-tenant is held before every slot, to cap the power
    int64_t arrival_ns = 0;  // for how long after the release more of its work may come
    int64_t wait_ns = 0;     // for how long after the release the work is expected to wait for the slot's other work
    bool is_last = true;     // of the slot's announcements
};

// The buffers of one slot in flight, and the launch that uses them.
struct InFlightSlot {
    Mailbox* mailbox;
    const Timestamps* timestamps;
    bool is_busy = false;
    SlotLaunch launch{};
    size_t tier_index = 0;
    int64_t begin_ns = 0;
    uint32_t sequence = 0;
    std::optional<Prediction> predicted{};
    double hoped_us = 0;
};

class SlotScheduler {
public:
    // How the caller polls. Only if it spins does the delay until a slot's end is seen count towards the drift.
    enum class Polling { kSpins, kAtWill };

    // Each of the `tiers` has a `num_sms`. They rise to the whole card.
    template <class Tier>
    SlotScheduler(Timetable& table, const Claims& claims, HoldTable holds, const std::vector<Tier>& tiers,
                  std::vector<InFlightSlot> in_flight, Polling polling)
        : holds(holds), table_(table), claims_(claims), range_{tiers.front().num_sms, tiers.back().num_sms},
          in_flight_(std::move(in_flight)), polling_(polling) {
        for (const Tier& tier : tiers) tiers_.push_back(tier.num_sms);
    }

    HoldTable holds;
    Sizer* sizer = nullptr;  // with none, the caller fills in each record's planned_tier and hold
    Sizer* second_sizer = nullptr;
    double least_room_us = INFINITY;  // of any window of the last class

    const InFlightSlot& in_flight(size_t index) const { return in_flight_[index]; }
    int64_t last_seen_ns() const { return last_seen_ns_; }  // when `poll` last found a slot finished
    int64_t claimed_tier() const { return cotenant::claimed_tier(claims_, range_); }
    int64_t worst_tier() const { return table_.worst; }
    Response response() const { return response_; }
    int64_t comparisons() const { return comparisons_; }

    void forget_corrections() { corrections_ = {}, response_ = {}, comparisons_ = num_sized_ = 0; }

    // Tells the co-tenants what the radio may need beyond its spans. With no sizer, that is a `fixed` tier.
    void publish_limits(int64_t fixed = 0) {
        SharedMemory::store(table_.reserved, sizer ? sizer->reserved() : fixed < range_.whole ? fixed : 0);
        SharedMemory::store(table_.worst, sizer ? tier_of_claims() : table_.reserved);
    }

    // Gives the co-tenants a while to finish long work that they placed before the radio asked for anything.
    void wait_for_room() const {
        poll_until([&] { return have_made_room(claims_, now_ns() + kSoonNs); }, kRoomTimeoutNs);
    }

    // Chooses the slot's tier and whether it has a hold. It needs a sizer.
    void size(Record& record, const uint32_t* counts, Window window = {}, DeadlineClass deadline_class = kFirst) {
        if (num_sized_++ % kReviewEvery == 0) follow_response(), publish_limits();
        Sizer& own = sizer_of(deadline_class).of(counts, window);
        const int64_t claimed = own.is_adaptive() ? claimed_tier() : 0;
        const Choice best = own.choose(), choice = claimed && own.has_work() ? own.on(claimed) : best;
        record.planned_tier = uint32_t(choice.tier), record.hold = choice.hold;
        const bool is_overload = own.has_work() && own.is_overload(best, own.drifts);
        record.overload = !is_overload ? kNone : own.is_overload(own.choose({}), {}) ? kLoad : kDrift;
    }

    // Announces a slot, and returns its span's number. `counts` is null if it has no work. Its hold is published, whose
    // number then replaces Record::hold. Forced idle time makes the hold start earlier, or is a hold of its own.
    // `before_write` precedes any driver call.
    template <class Callback>
    int64_t announce(Record& record, const uint32_t* counts, int64_t release_ns, SlotTiming timing,
                     Callback before_write, DeadlineClass deadline_class = kFirst) {
        const int64_t start_ns = release_ns + timing.wait_ns;
        Span span{0, start_ns, 0, 0, 0, 0, 0, 0, 0};
        if (counts) span = span_of(record, counts, start_ns, timing, deadline_class);
        const bool is_held = counts && record.hold;
        if (is_held || timing.forced_idle_ns) {
            const double critical_us = is_held && sizer ? sizer_of(deadline_class).hold_us(record.planned_tier) : 0;
            span.hold_start_ns = start_ns - timing.forced_idle_ns - timing.drain_ns;
            span.hold_lapse_ns = is_held ? start_ns + timing.lease_ns : start_ns - timing.drain_ns;
            span.hold_end_ns = std::min(span.hold_lapse_ns, start_ns + kLaunchNs + int64_t(1000 * critical_us));
            span.lapse_ns = std::max(span.lapse_ns, span.hold_lapse_ns);
            before_write();
            holds.expire(now_ns());
            span.hold = holds.append(span.hold_start_ns, clock_.to_gpu(span.hold_start_ns),
                                     span.hold_lapse_ns - span.hold_start_ns, span.hold_end_ns - span.hold_start_ns,
                                     is_held ? span.tier : 0);
        }
        record.hold = is_held ? uint32_t(span.hold) : 0;
        record.release_ns = release_ns, record.hold_start_ns = span.hold_start_ns;
        const int64_t number = span.tier || span.hold ? cotenant::announce(table_, span) : kNoSpan;
        // A slot whose packets come late may be followed at once by one whose packets come early.
        const int64_t next_ns = release_ns + timing.slot_ns - timing.arrival_ns;
        if (timing.is_last)
            SharedMemory::store(table_.announced_until_ns, std::max(table_.announced_until_ns, next_ns));
        return number;
    }

    // Moves the expected end of a span whose work begins late, because it waited for other work.
    void postpone(int64_t number, int64_t begin_ns) {
        if (Span* span = find(number); span && begin_ns > span->start_ns)
            SharedMemory::store(span->end_ns, std::min(span->lapse_ns, span->end_ns + begin_ns - span->start_ns));
    }

    // Returns whether a span is that of a slot with work, is still in the timetable, and counts.
    bool is_current(int64_t number) const {
        const Span* span = find(number);
        return span && span->tier && span->lapse_ns > now_ns();
    }

    // Begins a span, and returns the index of the tier to launch on.
    size_t take_tier(const Record& record, int64_t number) {
        int64_t sms = record.planned_tier;
        if (Span* span = find(number); span && sizer && sizer->is_adaptive())
            sms = take(*span, claims_, sms, now_ns(), range_);
        return index_of(sms);
    }

    // Lets co-tenants' work on the GPU see when the work on `stream`, which is the last of a slot, has ended.
    void signal_end(int64_t number, CUstream stream) const {
        if (const Span* span = find(number); span && span->signal)
            holds.signal_end(number, uint32_t(span->signal), stream);
    }

    // Ends the span of a slot whose last launch will not come.
    void withdraw(int64_t number) {
        if (is_current(number)) signal_end(number, nullptr), end_span(number, now_ns());
    }

    // Fills in the mailbox of a free in-flight slot, and calls `start` to launch. The bookkeeping comes after that.
    template <class Callback>
    void begin(size_t index, const SlotLaunch& launch, size_t tier_index, int64_t begin_ns, Callback start) {
        InFlightSlot& slot = in_flight_[index];
        Record& record = *launch.record;
        const uint32_t hold = launch.is_last ? record.hold : 0;
        *slot.mailbox = {launch.results, hold ? holds.address() : 0, hold, ++sequence_, {}};
        start();
        slot = {slot.mailbox, slot.timestamps, true, launch, tier_index, begin_ns, sequence_};
        record.late_us = std::max(record.late_us, microseconds(begin_ns - launch.release_ns));
        record.release_ns = launch.release_ns;
        record.tier = uint32_t(tiers_[tier_index]), record.claimed_tier = uint32_t(claimed_tier());
        if (sizer && launch.counts) predict(slot);
    }

    // Returns whether a busy in-flight slot has finished, and then frees and records it. A slot's latency is that of
    // its slowest launch, and its GPU time their sum. Otherwise `on_waiting` gets the nanoseconds since the launch.
    template <class Callback>
    bool poll(size_t index, Callback on_waiting) {
        InFlightSlot& slot = in_flight_[index];
        const auto times = slot.timestamps->read(slot.sequence);
        const int64_t seen_ns = now_ns(), release_ns = slot.launch.release_ns;
        if (!times) {
            on_waiting(seen_ns - slot.begin_ns);
            if (seen_ns - slot.begin_ns > kSlotTimeoutNs)
                throw Error("slot " + std::to_string(slot.launch.slot) + " did not finish within 10 s");
            return false;
        }
        const auto [end_ns, gpu_ns, critical_ns] = *times;
        clock_.add(slot.begin_ns + gpu_ns, seen_ns, end_ns);
        slot.is_busy = false;
        if (slot.launch.is_last) end_span(slot.launch.span, seen_ns);
        Record& record = *slot.launch.record;
        record.latency_us = std::max(record.latency_us, microseconds(seen_ns - release_ns));
        record.started_us = std::max(record.started_us, microseconds(end_ns - gpu_ns - clock_.to_gpu(release_ns)));
        record.gpu_us += microseconds(gpu_ns), record.critical_us += microseconds(critical_ns);
        if (sizer && slot.predicted) correct_sizer(slot, seen_ns, microseconds(gpu_ns));
        last_seen_ns_ = seen_ns;
        return true;
    }

    // Withdraws all that the timetable asks of the co-tenants.
    void end_run() {
        for (int64_t* word : {&table_.reserved, &table_.worst, &table_.announced_until_ns})
            SharedMemory::store(*word, 0);
        for (Span& span : table_.spans) SharedMemory::store(span.lapse_ns, std::min(span.lapse_ns, now_ns()));
    }

    static constexpr int64_t kLaunchNs = 8'000;  // from a slot's release to its first kernel

private:
    struct Corrections {
        std::array<Drift, 2> drifts;  // by Sizer::is_quiet
        double last_delay_us;
    };

    static constexpr int64_t kSoonNs = 2'000'000, kRoomTimeoutNs = 2'000'000'000;
    static constexpr int64_t kReviewEvery = 32;  // slots

    Span* find(int64_t number) const {
        return number != kNoSpan && uint64_t(table_.num_spans - 1 - number) < kSpans ? &table_.spans[number % kSpans]
                                                                                     : nullptr;
    }

    size_t index_of(int64_t sms) const {
        return size_t(std::upper_bound(tiers_.begin() + 1, tiers_.end(), sms) - tiers_.begin()) - 1;
    }

    Sizer& sizer_of(DeadlineClass deadline_class) const { return *(deadline_class == kFirst ? sizer : second_sizer); }

    // Returns the smallest tier on which the worst work of every class fits, one after the other, with no hold.
    int64_t tier_of_claims() const {
        if (!second_sizer) return sizer->worst_tier({0, least_room_us});
        const int64_t least = sizer->worst_tier();
        if (!sizer->is_adaptive()) return least;
        size_t index = index_of(least);
        while (second_sizer->worst_tier({sizer->worst_us(tiers_[index]), least_room_us}) > tiers_[index]) ++index;
        return tiers_[index];
    }

    // With no sizer, as in a calibration, a slot keeps its tier until the next one.
    Span span_of(const Record& record, const uint32_t* counts, int64_t start_ns, SlotTiming timing,
                 DeadlineClass deadline_class) {
        const Choice choice{record.planned_tier, record.hold != 0};
        const bool is_shared = choice.tier == range_.whole && !(sizer && sizer->is_adaptive());
        const int64_t next_ns = start_ns + timing.slot_ns;
        Span span{is_shared ? 0 : choice.tier, start_ns, next_ns, next_ns, 0, 0, 0, 0, 0};
        if (!sizer) return span;
        Sizer& own = sizer_of(deadline_class).of(counts);
        // A lease is no longer than a gate may wait, and a slot with a long deadline needs its SMs beyond that.
        span.lapse_ns = start_ns + timing.arrival_ns + std::max(timing.lease_ns, int64_t(2000 * own.deadline_us()));
        span.end_ns = start_ns + timing.arrival_ns + kLaunchNs + int64_t(1000 * own.usual_us(choice));
        span.end_ns = std::min(span.end_ns, span.lapse_ns);
        span.signal = own.is_adaptive() ? uint32_t(start_ns) | 1 : 0;
        return span;
    }

    void end_span(int64_t number, int64_t time_ns) {
        if (Span* span = find(number); span && sizer)
            SharedMemory::store(span->lapse_ns, std::min(span->lapse_ns, time_ns));
    }

    // Takes the mean response of the co-tenants that have work. One that has stalled has none.
    void follow_response() {
        Response sum{0, 0};
        int64_t count = 0, comparisons = 0;
        const int64_t recent_ns = now_ns() - kSoonNs;
        for (const Claim& claim : claims_) {
            if (SharedMemory::load(claim.busy_until_ns) < recent_ns) continue;
            const auto share = [](const int64_t& word, double most) {
                return std::clamp(1e-3 * double(SharedMemory::load(word)), 0.0, most);
            };
            // An elasticity above 1 comes from the last wave beside a small tier, and holds for no other tier.
            sum.elasticity += share(claim.elasticity, 1), sum.hold_cost += share(claim.hold_cost, 1.5), ++count;
            comparisons += std::clamp<int64_t>(SharedMemory::load(claim.comparisons), 0, INT32_MAX);
        }
        if (!(has_cotenant_ = count)) return;
        response_ = {sum.elasticity / double(count), sum.hold_cost / double(count)}, comparisons_ = comparisons;
        for (Sizer* each : {sizer, second_sizer})
            if (each) each->set_response(response_);
    }

    // Predicts a slot on the tier that it was launched on, and notes that in its record.
    void predict(InFlightSlot& slot) {
        Record& record = *slot.launch.record;
        const Choice choice{record.tier, record.hold != 0};
        Sizer& own = sizer_of(slot.launch.deadline_class).of(slot.launch.counts);
        const double drift = own.drifts[own.is_quiet(choice)];
        slot.predicted = own.predict(choice), slot.hoped_us = own.hoped_us(choice);
        record.predicted_us = float(slot.launch.wait_us + slot.predicted->tail_us(drift));
        record.drift = float(std::max(0.0, drift)), record.relief = float(std::max(0.0, -drift));
    }

    // Updates the usual length and the drift. A delay beyond the GPU time counts only if the last slot had it too,
    // as more SMs do not help against a stall of the host. A wait for the caller, or for the slot before, is no delay.
    void correct_sizer(const InFlightSlot& slot, int64_t seen_ns, double gpu_us) {
        const Record& record = *slot.launch.record;
        const Choice choice{record.tier, record.hold != 0};
        Sizer& own = sizer_of(slot.launch.deadline_class);
        auto& [drifts, last_delay_us] = corrections_[slot.launch.deadline_class];
        if (slot.launch.is_last) own.learn_length(choice, record.gpu_us / std::max(slot.hoped_us, 1.0));
        if (!own.follows_drift) return;
        const double own_us = microseconds(seen_ns - std::max(slot.begin_ns, last_seen_ns_));
        const double delay_us = polling_ == Polling::kSpins ? std::max(0.0, own_us - gpu_us) : 0;
        std::optional excess = slot.predicted->excess(record.gpu_us + std::min(delay_us, last_delay_us));
        last_delay_us = delay_us;
        // A slot that was quick beside no co-tenant, or that is not whole yet, says nothing of the allowance.
        if (excess < 0 && !(has_cotenant_ && slot.launch.is_last)) excess.reset();
        for (const bool is_quiet : {false, true}) {
            drifts[is_quiet].add(is_quiet == own.is_quiet(choice) ? excess : std::nullopt);
            own.drifts[is_quiet] = std::max(drifts[is_quiet].share(), own.least_drift());
        }
    }

    Timetable& table_;
    const Claims& claims_;
    std::vector<int64_t> tiers_;
    const TierRange range_;
    std::vector<InFlightSlot> in_flight_;
    const Polling polling_;
    ClockMap clock_;
    std::array<Corrections, 2> corrections_{};  // by deadline class
    Response response_;
    bool has_cotenant_ = false;
    uint32_t sequence_ = 0;
    int64_t last_seen_ns_ = 0, num_sized_ = 0, comparisons_ = 0;
};

}  // namespace cotenant
