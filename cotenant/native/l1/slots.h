// The slots of cotenant.h: checks the order of the L1's calls, passes them to the SlotScheduler, and hands the records
// to the host. After its set-up, it allocates only to throw.
#pragma once
#include <atomic>
#include <memory>

#include "card.h"

namespace cotenant::l1 {

class Slots {
public:
    static constexpr int64_t kDepth = kHoldRing, kMostAhead = 24;

    Slots(const cotenant_config& config, const Link& link, const Card& card);
    // Waits for the slots in flight, and withdraws the holds and the spans.
    ~Slots();

    // Takes the host's sizer. One other thread may call this, once.
    void offer(std::string_view sizer);
    // Gives the co-tenants a while to make room.
    void wait_for_room();

    int64_t announce(int64_t release_ns, const uint32_t* counts);
    const cotenant_tier& begin(int64_t number);
    void end_hold(int64_t number);
    void end(int64_t number);
    bool is_done(int64_t number);

private:
    enum class Stage { kPassed, kAnnounced, kBegun, kEnded };
    struct Slot {
        Stage stage = Stage::kPassed;
        Entry entry{};
        int64_t release_ns = 0, span = kNoSpan;
    };

    void skip(Slot& slot);
    Slot& at(int64_t number, Stage stage);
    const cotenant_tier& tier_of(size_t index) const { return card_.tiers[scheduler_.in_flight(index).tier_index]; }
    void clear_holds();
    void compare_clocks();
    void follow_host();
    bool poll(size_t index);
    void collect();

    const Card& card_;
    Cleanup cleanup_;
    Shared& shared_;
    SlotScheduler scheduler_;
    const int64_t slot_ns_, notice_ns_;
    std::vector<uint32_t> max_counts_;
    std::unique_ptr<Sizer> offered_;
    std::atomic<bool> is_offered_{false};
    std::array<Slot, kDepth> slots_{};  // each has the in-flight slot of its index
    int64_t order_ = 0, announced_ = 0, written_ = 0, last_release_ns_ = 0;
};

}  // namespace cotenant::l1
