#include "gaps.h"

#include <algorithm>
#include <atomic>

#include "cotenant/native/partition.h"
#include "cotenant/native/timetable.h"
#include "link.h"

namespace cotenant {
namespace {

// Slots are not announced so far ahead, and are expected to repeat those of this long ago. All TDD periods divide it.
constexpr int64_t kRepeatNs = 20'000'000;
constexpr int64_t kGapTimeoutNs = 11'000'000;  // over the longest TDD period
constexpr int64_t kWaitPerShortening = 20;     // gaps are sought 1 µs shorter for each 20 µs of waiting
constexpr int64_t kSearchStepNs = 50'000;
constexpr int64_t kTurnTimeoutNs = 200'000'000;  // for the requests of other processes
constexpr int64_t kDrainTimeoutNs = 5'000'000;
constexpr int64_t kStaleNs = 200'000;  // a process whose work is overdue keeps moving its end to the present

std::atomic<const Timetable*> timetable{nullptr};
std::atomic<Tenants*> tenants{nullptr};  // set first

bool has_slot_starting(int64_t after_ns, int64_t until_ns) {
    const auto is_within = [&](int64_t time_ns) { return time_ns > after_ns && time_ns <= until_ns; };
    const Span* const spans = timetable.load()->spans;
    return std::any_of(spans, spans + kSpans, [&](const Span& span) {
        const int64_t start_ns = SharedMemory::load(span.start_ns);
        return SharedMemory::load(span.tier) && (is_within(start_ns) || is_within(start_ns + kRepeatNs));
    });
}

// Waits until no slot would begin in any of the gaps. It returns at once if no such time is expected soon.
void wait_for(std::initializer_list<Gap> gaps) {
    const auto are_free = [&, began_ns = now_ns()](int64_t time_ns) {
        const int64_t shortening_ns = (time_ns - began_ns) / kWaitPerShortening;
        return std::none_of(gaps.begin(), gaps.end(), [&](const Gap& gap) {
            return has_slot_starting(time_ns + gap.start_ns, time_ns + gap.end_ns - shortening_ns);
        });
    };
    for (int64_t time_ns = now_ns(), last_ns = time_ns + kGapTimeoutNs; !are_free(time_ns);)
        if ((time_ns += kSearchStepNs) > last_ns) return;
    poll_until([&] { return are_free(now_ns()); }, kGapTimeoutNs);
}

bool is_card_idle() {
    const Claims& claims = tenants.load()->claims;
    const int64_t stale_ns = now_ns() - kStaleNs;
    return std::all_of(claims, claims + kMaxClaims,
                       [&](const Claim& each) { return SharedMemory::load(each.busy_until_ns) < stale_ns; });
}

}  // namespace

void map_timetable() try {
    const Link link(false);
    for (const int file : link.send('M') ? link.receive().files : std::vector<int>()) {
        const Cleanup last{{[&] { close(file); }}};
        tenants = &map_shared<Tenants>(file, claims_offset(), Cleanup::never());
        timetable = &map_shared<const Timetable>(file, 0, Cleanup::never());
    }
} catch (const std::exception&) {  // its first work will be refused, with the cause
}

TimedRequest::TimedRequest(std::initializer_list<Gap> gaps) {
    if (!timetable || !has_slot_starting(now_ns(), kForeverNs)) return;
    poll_until([&] { return idle_until_ns_ = tenants.load()->idle.begin(); }, kTurnTimeoutNs);
    poll_until(is_card_idle, kDrainTimeoutNs);
    wait_for(gaps);
}

TimedRequest::~TimedRequest() {
    if (idle_until_ns_) tenants.load()->idle.end(idle_until_ns_);
}

}  // namespace cotenant
