// All of one process's work for the SMs, one launch after another, each on the partition that placement.h gives it.
// Work that is on the GPU cannot be recalled, so the timeline takes a launch only just before the GPU needs it.
#pragma once
#include <deque>
#include <unordered_map>

#include "cotenant/native/partition.h"
#include "fair_share.h"
#include "piece.h"

namespace cotenant {

// One thread uses it, with the primary context current.
class Timeline {
public:
    struct Setup {
        const Timetable& table;
        Tenants& tenants;
        int claim_index;
        CUdeviceptr holds;
        const void* marker_cubin;
        int sm_step;
        bool is_gated;
        bool has_flags;  // whether the radio raises flags, in place of announcing holds
        int weight = 1;
        bool is_radio = false;  // it takes the radio's partitions, and a tier is the SMs that it leaves
    };

    Timeline(const Setup& setup, Cleanup& cleanup);

    // Notes what has finished, and reads the timetable. It throws if the work on the GPU has failed.
    void poll();
    // Issues the next part of a launch if it is due, and moves `done` on by its units. Call `poll` first.
    // It returns the driver's error if that refuses the launch. `owner` is kept until the part has run.
    CUresult advance(const Launch& launch, uint32_t& done, const std::shared_ptr<const void>& owner = {});
    // Waits for all the work, and returns false if the time ran out first.
    bool drain(int64_t timeout_ns);

    // The stream on which the last launch went, and its context. Anything else on it ends a chain of early starts.
    CUstream stream() { return previous_ = nullptr, current().stream; }
    CUcontext context() const { return current().context; }

    bool is_idle() const { return pieces_.empty() && open_.parts.empty(); }
    // Yields the CPU between two polls. It sleeps only if nothing is about to happen, since a sleep may outlast a
    // piece.
    void pause() const;
    CUdeviceptr tier_word() const { return tier_word_; }
    int64_t num_sms() const { return num_sms_; }
    int64_t tier() const { return cursor_.tier; }
    int64_t tier_changes() const { return tier_changes_; }
    std::string report() { return accounts_.report(); }

private:
    struct PartitionStream {
        CUcontext context;
        CUstream stream;
        CUevent left;  // recorded when the timeline moves to another partition
    };

    const PartitionStream& beside(int64_t tier) const {
        return streams_[size_t(std::lower_bound(tiers_.begin(), tiers_.end(), tier) - tiers_.begin())];
    }
    const PartitionStream& current() const { return beside(cursor_.tier); }

    void create_partitions(CUdevice device, int sm_step, Cleanup& cleanup);
    Site& site_of(const Launch& launch);
    void collect(int64_t now_ns);
    void predict();
    int64_t tier_to_claim(const Site& site) const;
    bool needs_idle_slots(const Site& site) const;
    Placement place_trial(const Work& work) const;
    Placement claim_for(const Work& work);
    void wait(const Placement& placement);
    void move_to(int64_t tier);
    void close_piece(int64_t next_tier, Condition condition = {}, Estimate waits_until = {});
    void close_piece();
    CUresult issue(const Launch& launch, const Placement& placement, uint32_t first, bool is_claimed);

    const Timetable& table_;
    const Claims& claims_;
    Claim& claim_;
    const IdleTime& idle_time_;
    const CUdeviceptr holds_;
    const bool is_gated_, has_flags_, is_radio_;
    const int64_t num_sms_;
    bool can_start_early_, has_just_issued_ = false, is_due_ = true;
    std::vector<int64_t> tiers_;
    std::vector<PartitionStream> streams_;  // by tier
    Function marker_{"marker", kChained};
    CUdeviceptr tier_word_;
    Stamp* stamps_;

    Accounts accounts_;
    FairShare share_;
    std::unordered_map<uint64_t, Site> sites_;
    Outlook outlook_;
    Cursor cursor_;
    std::deque<Piece> pieces_;  // on the GPU
    Piece open_;                // on the GPU too, but with no marker yet
    const Function* previous_ = nullptr;  // of the last operation on the current stream, if that was a launch
    int64_t written_tier_ = -1, num_markers_ = 0, tier_changes_ = 0, ungated_ns_ = 0;
    int64_t gpu_offset_ns_ = 0;  // from the host's clock to the GPU's
    int64_t last_end_ns_ = 0, last_poll_ns_ = 0, last_issue_ns_ = 0, checked_ns_ = 0, postponed_ns_ = 0,
            overdue_ns_ = 0;
};

}  // namespace cotenant
