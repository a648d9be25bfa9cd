// The timetable and the claims, through which the radio and the co-tenants share the SMs. Both lie in host memory.
//
// The radio announces a span for each slot, and co-tenants place their work around the spans. Work that cannot be
// placed so needs a claim, under which the card is split as for the worst slot. For that, each side stores what it is
// about to use, fences, and then reads what the other has stored. So at least one of them sees the other.
//
// scheduler/timetable.py has the layouts of both. A tier is a number of SMs, and times are on CLOCK_MONOTONIC.
#pragma once
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "now.h"

namespace cotenant {

constexpr int64_t kSpans = 64, kStays = 64;
constexpr int64_t kForeverNs = INT64_MAX / 4;

// The time for which one slot needs its tier, and its hold. Forced idle time alone makes a span with no tier.
struct Span {
    int64_t tier;
    int64_t start_ns, end_ns;  // the end is the expected one
    int64_t lapse_ns;          // it counts for nothing after this, which the radio lowers when the slot has ended
    int64_t signal;            // what the GPU writes to the hold table when the slot ends; 0 if it writes nothing
    int64_t hold;              // its number, or 0
    int64_t hold_start_ns, hold_end_ns, hold_lapse_ns;
};

// Written by the radio alone. All zeros asks for nothing.
struct Timetable {
    int64_t reserved;  // the tier of a static split
    int64_t worst;     // the tier that the worst slot needs with no hold, and so any time that is not announced
    int64_t announced_until_ns;
    int64_t num_spans;
    Span spans[kSpans];
};

// A time for which a co-tenant's work ran beside one tier.
struct Stay {
    int64_t tier, start_ns, end_ns;
};

// Written by one co-tenant process alone.
struct Claim {
    int64_t tier;           // it keeps the partition beside this tier, whatever is announced; 0 if it claims nothing
    int64_t busy_until_ns;  // the latest end of its work on the GPU; 0 when it has none
    int64_t work_ns;        // the work that it has finished, as time on the whole card
    int64_t elasticity, hold_cost, comparisons;  // its `Response` in thousandths, and how many pieces that rests on
    int64_t weight, weighted_ns;                 // see dispatch/fair_share.h
    int64_t num_stays;
    Stay stays[kStays];
};

constexpr int kMaxClaims = 16;
using Claims = Claim[kMaxClaims];  // the first is the built-in co-tenant's

// A time in which no co-tenant issues work, because one of them opens or closes a channel (shim/gaps.h). One process
// at a time may ask for it. It runs out by itself, in case that process ends.
class IdleTime {
public:
    bool is_on() const { return is_valid(__atomic_load_n(&until_ns_, __ATOMIC_ACQUIRE)); }

    // Returns what `end` needs, or 0 if it is another's turn.
    int64_t begin() {
        const int64_t before_ns = __atomic_load_n(&until_ns_, __ATOMIC_ACQUIRE), until_ns = now_ns() + kLongestNs;
        return !is_valid(before_ns) && replace(before_ns, until_ns) ? until_ns : 0;
    }
    void end(int64_t until_ns) { replace(until_ns, 0); }

private:
    static constexpr int64_t kLongestNs = 30'000'000;

    // The clock is read after the word, which it could otherwise find too far ahead.
    static bool is_valid(int64_t until_ns) {
        if (!until_ns) return false;
        const int64_t now = now_ns();
        return until_ns > now && until_ns <= now + kLongestNs;
    }
    bool replace(int64_t old_ns, int64_t new_ns) {
        return __atomic_compare_exchange_n(&until_ns_, &old_ns, new_ns, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }

    int64_t until_ns_;
};

// All that the co-tenants write.
struct Tenants {
    Claims claims;
    IdleTime idle;
};

// In the timetable's file, `Tenants` has pages of its own, so that each side maps only its own part to write.
inline size_t claims_offset() {
    const size_t page = size_t(sysconf(_SC_PAGESIZE));
    return (sizeof(Timetable) + page - 1) / page * page;
}

// The valid tiers, from the smallest to the whole card. A claim of any other number is ignored.
struct TierRange {
    int64_t smallest = 1, whole = INT64_MAX;
};

// The protocol takes its memory as a parameter so that a test can interleave the accesses.
struct SharedMemory {
    static int64_t load(const int64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
    static void store(int64_t& word, int64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }
    static void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
};

// Radio: announces a span, and returns its number. Those with a hold come in the order of their starts.
inline int64_t announce(Timetable& table, const Span& span) {
    const int64_t number = table.num_spans;
    table.spans[number % kSpans] = span;
    SharedMemory::store(table.num_spans, number + 1);
    return number;
}

// Returns the smallest tier that is claimed, or 0 if there is no claim.
template <class Memory = SharedMemory>
int64_t claimed_tier(const Claims& claims, TierRange range = {}) {
    int64_t least = 0;
    for (const Claim& claim : claims) {
        const int64_t tier = Memory::load(claim.tier);
        if (tier >= range.smallest && tier < range.whole && (!least || tier < least)) least = tier;
    }
    return least;
}

// Returns when a span is expected to end if its slot runs on the `claimed` tier, and not on its own.
inline int64_t end_on(const Span& span, int64_t claimed) {
    const bool is_slower = claimed && claimed < span.tier;
    return is_slower ? std::min(span.lapse_ns, span.start_ns + (span.end_ns - span.start_ns) / claimed * span.tier)
                     : span.end_ns;
}

// Radio: begins a span, and returns the tier to launch on. That is `planned`, unless a co-tenant has a claim.
template <class Memory = SharedMemory>
int64_t take(Span& span, const Claims& claims, int64_t planned, int64_t now_ns, TierRange range = {}) {
    if (now_ns < span.start_ns) Memory::store(span.start_ns, now_ns);
    const Span announced = span;
    for (int64_t tier = planned, tries = 0;; ++tries) {
        Memory::store(span.end_ns, end_on(announced, tier));
        Memory::store(span.tier, tier);
        Memory::fence();
        const int64_t claimed = claimed_tier<Memory>(claims, range), again = claimed ? claimed : planned;
        // A co-tenant cannot keep the radio here by changing its claim.
        if (again == tier || tries == kMaxClaims) return tier;
        tier = again;
    }
}

// Co-tenant: makes a claim, or ends it with a tier of 0. It must read the spans again before it launches.
template <class Memory = SharedMemory>
void set_claim(Claim& claim, int64_t tier) {
    Memory::store(claim.tier, tier);
    Memory::fence();
}

// Returns whether all that the co-tenants have on the GPU either ends by `time_ns`, or runs under a claim.
inline bool have_made_room(const Claims& claims, int64_t time_ns) {
    return std::all_of(claims, claims + kMaxClaims, [&](const Claim& each) {
        return SharedMemory::load(each.tier) || SharedMemory::load(each.busy_until_ns) <= time_ns;
    });
}

// How a co-tenant's throughput follows its SMs and the holds. See sizer/choice.py.
struct Response {
    double elasticity = 0.75, hold_cost = 1;
};

}  // namespace cotenant
