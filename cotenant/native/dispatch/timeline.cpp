#include "timeline.h"

#include <sched.h>

#include <utility>

#include "cotenant/native/holds.h"

namespace cotenant {
namespace {

// The length of a piece, and how far ahead of the GPU launches are issued. Both are short near a slot.
struct Pace {
    int64_t piece_ns, lead_ns;
};
constexpr Pace kNearSlot{100'000, 150'000}, kClear{300'000, 400'000};

constexpr size_t kMaxPieces = 64, kStamps = 2 * kMaxPieces, kMaxSites = 1 << 18;
constexpr int64_t kStayedNs = 2'000'000;      // work that has kept its partition for so long is expected to stay
constexpr int64_t kIdleNs = 200'000;          // a piece that gets no launch for so long is closed
constexpr int64_t kSuspectNs = 2'000'000;  // when a marker is so late, the driver is asked whether the work has failed
constexpr int64_t kPatienceNs = 10'000'000;   // a launch that has been postponed for so long takes a claim
constexpr int64_t kFlagGateEveryNs = 12'000;  // of kernels with no gates of their own
constexpr int64_t kRereadNs = 10'000;         // in a run of launches, between two readings of the timetable
// For a cooperative launch that no claim has room for: the longest and the shortest time with no radio work in which
// its first run is tried, and for how long it waits.
constexpr int64_t kLongestTrialNs = 2'400'000, kShortestTrialNs = 300'000, kLongestPostponedNs = 1'000'000'000;
constexpr int64_t kStartTimeoutNs = 30'000'000'000;

int device_attribute(CUdevice_attribute key) {
    int value;
    CHECKED(cuDeviceGetAttribute, &value, key, 0);
    return value;
}

// Work that has stayed on its partition for a while, and has a later slot to stay for, is as if on a static split.
Pace pace_at(const Outlook& outlook, const Cursor& cursor) {
    const int64_t until_ns = std::max(cursor.expected_ns, outlook.now_ns) + kClear.lead_ns;
    const bool stays = outlook.now_ns - cursor.moved_ns > kStayedNs && !outlook.slots.empty() &&
                       outlook.slots.back().start_ns > until_ns;
    return outlook.is_clear(outlook.now_ns, until_ns, stays ? cursor.tier : 0) ? kClear : kNearSlot;
}

}  // namespace

Timeline::Timeline(const Setup& setup, Cleanup& cleanup)
    : table_(setup.table), claims_(setup.tenants.claims), claim_(setup.tenants.claims[setup.claim_index]),
      idle_time_(setup.tenants.idle), holds_(setup.holds), is_gated_(setup.is_gated), has_flags_(setup.has_flags),
      is_radio_(setup.is_radio), num_sms_(device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)),
      can_start_early_(device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9),
      accounts_(claim_, num_sms_), share_(claims_, claim_, setup.weight) {
    CUlibrary library;
    CUkernel kernel;
    void* stamps;
    CHECKED(cuLibraryLoadData, &library, setup.marker_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
    CHECKED(cuLibraryGetKernel, &kernel, library, "mark");
    CHECKED(cuKernelGetFunction, &marker_.handle, kernel);
    CHECKED(cuMemAlloc, &tier_word_, sizeof(unsigned));
    CHECKED(cuMemHostAlloc, &stamps, kStamps * sizeof(Stamp), CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    stamps_ = static_cast<Stamp*>(stamps);
    create_partitions(0, setup.sm_step, cleanup);
    // A stream's first launch is slow. The clocks are compared meanwhile.
    for (auto tier = tiers_.rbegin(); tier != tiers_.rend(); ++tier) {
        open_.tier = cursor_.tier = *tier, previous_ = nullptr;
        close_piece(*tier);
        if (!drain(kStartTimeoutNs)) throw Error("the GPU did not run a kernel within 30 s");
    }
}

// Creates the co-tenant's side of every split that the radio makes (gc/pairs.py).
void Timeline::create_partitions(CUdevice device, int sm_step, Cleanup& cleanup) {
    const auto add = [&](int64_t tier, CUcontext context, CUstream stream) {
        cleanup.push_back([=] { REAL(cuStreamDestroy)(stream); });
        const Scope scope(context);
        tiers_.push_back(tier), streams_.push_back({context, stream, new_event()});
    };
    CUcontext primary;
    CUdevResource whole{};
    CHECKED(cuCtxGetCurrent, &primary);
    CHECKED(cuDeviceGetDevResource, device, &whole, CU_DEV_RESOURCE_TYPE_SM);
    add(0, primary, new_stream());
    for (int64_t wanted = kTierStep; wanted <= num_sms_ - kTierStep; wanted += sm_step) {
        const int64_t radios = is_radio_ ? num_sms_ / kTierStep * kTierStep - wanted : wanted;
        SmSplit split = split_sms(whole, unsigned(radios), sm_step);
        if (is_radio_) std::swap(split.radio, split.cotenant);
        if (split.radio.sm.smCount == tiers_.back() || !split.cotenant.sm.smCount) continue;
        const Partition partition(split.cotenant, device, cleanup);
        add(split.radio.sm.smCount, partition.context, partition.new_stream());
    }
}

Site& Timeline::site_of(const Launch& launch) {
    if (launch.site) return *launch.site;
    if (const auto found = sites_.find(launch.key); found != sites_.end()) return *(launch.site = &found->second);
    // When the table is full, a function's new launches share one site.
    const uint64_t key = sites_.size() < kMaxSites ? launch.key : uint64_t(launch.function);
    return *(launch.site = &sites_.try_emplace(key, launch.guess_ns, launch.is_guess_safe, num_sms_).first->second);
}

void Timeline::poll() {
    const int64_t now = now_ns(), num_spans = outlook_.num_spans;
    if (std::exchange(has_just_issued_, false) && now - last_poll_ns_ < kRereadNs) return void(outlook_.now_ns = now);
    outlook_.read(table_, claims_, claim_, now, num_sms_);
    if (outlook_.num_spans < num_spans)
        cursor_.passed_slots = cursor_.passed_holds = {};  // a new radio has cleared the timetable
    collect(now);
    is_due_ = share_.is_due(now);
    if (!open_.parts.empty() && now - last_issue_ns_ > (is_radio_ ? kRereadNs : kIdleNs)) close_piece();
    const auto is_claimed = [](const Piece& each) { return each.is_claimed; };
    if (claim_.tier && !postponed_ns_ && !open_.is_claimed &&
        std::none_of(pieces_.begin(), pieces_.end(), is_claimed)) {
        set_claim(claim_, 0);
        outlook_.read(table_, claims_, claim_, now_ns(), num_sms_);
    }
    predict();
    if (overdue_ns_ > kSuspectNs && now - checked_ns_ > kSuspectNs)
        checked_ns_ = now, is_finished(beside(pieces_.front().tier).stream);
}

void Timeline::collect(int64_t now) {
    for (; !pieces_.empty(); pieces_.pop_front()) {
        const Piece& piece = pieces_.front();
        const auto arrived_ns = int64_t(piece.stamp->arrived_ns), left_ns = int64_t(piece.stamp->left_ns);
        if (!arrived_ns || !left_ns) break;
        // The marker ended after the last look, less the time that its stamp takes to arrive, and before now.
        const int64_t least_ns = left_ns - now_ns();
        gpu_offset_ns_ =
            std::clamp(gpu_offset_ns_, least_ns, std::max(least_ns, left_ns - last_poll_ns_ + kLaunchLatencyNs));
        accounts_.add(piece, outlook_, last_end_ns_, arrived_ns - gpu_offset_ns_);
        last_end_ns_ = left_ns - gpu_offset_ns_;
    }
    last_poll_ns_ = now;
}

void Timeline::predict() {
    Estimate end{last_end_ns_, last_end_ns_};
    overdue_ns_ = 0;
    for (const Piece& piece : pieces_) {
        end = piece.end(outlook_, end, accounts_.hold_cost());
        end.expected_ns = std::max({end.expected_ns, piece.waits_until.expected_ns, piece.closed_ns});
        if (&piece == &pieces_.front()) overdue_ns_ = outlook_.now_ns - end.expected_ns;
        end.expected_ns = std::max(end.expected_ns, outlook_.now_ns);
        end.latest_ns = std::max({end.latest_ns, piece.waits_until.latest_ns, end.expected_ns});
    }
    end = open_.end(outlook_, end, accounts_.hold_cost());
    cursor_.expected_ns = end.expected_ns, cursor_.latest_ns = end.latest_ns;
    SharedMemory::store(claim_.busy_until_ns, is_idle() ? 0 : end.latest_ns);
}

void Timeline::pause() const {
    const bool is_slow = overdue_ns_ > kSuspectNs || cursor_.expected_ns - outlook_.now_ns > kSuspectNs ||
                         (postponed_ns_ && outlook_.now_ns - postponed_ns_ > 2 * kPatienceNs);
    if (const timespec nap{0, 20'000}; is_slow) nanosleep(&nap, nullptr);
    else sched_yield();
}

CUresult Timeline::advance(const Launch& launch, uint32_t& done, const std::shared_ptr<const void>& owner) {
    const Pace pace = pace_at(outlook_, cursor_);
    if (cursor_.expected_ns - outlook_.now_ns > pace.lead_ns || pieces_.size() >= kMaxPieces) return CUDA_SUCCESS;
    // The wait does not count towards a claim, nor towards a cooperative launch's failure.
    if (idle_time_.is_on()) return postponed_ns_ = 0, close_piece(), CUDA_SUCCESS;
    if (!postponed_ns_ && !is_due_) return close_piece(), CUDA_SUCCESS;
    Site& site = site_of(launch);
    // Its first time is about to be known, and will spare the rest a claim.
    if (site.has_been_issued && !site.is_timed() && outlook_.worst > outlook_.reserved) return CUDA_SUCCESS;
    const Work work{site, launch.shape, launch.shape.units - done, launch.function->is(kGated)};
    const Placer placer(tiers_, num_sms_, outlook_, cursor_, accounts_.response(), work);
    Placement placement = placer.place();
    if (placement.action == Placement::kClaim && needs_idle_slots(site)) {
        if (postponed_ns_ && outlook_.now_ns - postponed_ns_ > kLongestPostponedNs)
            return postponed_ns_ = 0, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
        placement = site.is_timed() ? Placement{Placement::kPostpone} : place_trial(work);
    }
    const bool is_starving =
        placement.action != Placement::kLaunch && postponed_ns_ && outlook_.now_ns - postponed_ns_ > kPatienceNs;
    const bool is_claimed =
        placement.action == Placement::kClaim || (is_starving && tier_to_claim(site) <= site.max_tier);
    if (is_claimed) placement = claim_for(work);
    if (placement.action != Placement::kLaunch) {
        if (!postponed_ns_) postponed_ns_ = outlook_.now_ns;
        if (!is_claimed && claim_.tier && is_idle()) set_claim(claim_, 0);
        return placement.action == Placement::kWait ? wait(placement) : close_piece(), CUDA_SUCCESS;
    }
    postponed_ns_ = 0;
    const int64_t num_sms = num_sms_ - placement.tier;
    const bool is_one_turn = site.wants_one_turn(launch.shape, num_sms) &&
                             launch.shape.units_in(num_sms, 2) <= placement.units &&
                             launch.shape.turns(num_sms, 1) == 1;
    if (is_one_turn) placement.units = launch.shape.units_in(num_sms, 1);
    const bool is_alone = is_one_turn || !site.is_timed();
    placement.is_ungated = launch.function->ungated && launch.shape.is_cuttable && !is_alone && !has_flags_ &&
                           site.is_well_known(num_sms) && placer.meets_no_hold(placement);
    move_to(placement.tier);
    if (is_alone) close_piece();
    if (const CUresult status = issue(launch, placement, done, is_claimed)) {
        const bool is_too_large =
            status == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE || status == CUDA_ERROR_INVALID_CLUSTER_SIZE;
        if (!is_too_large || placement.tier <= outlook_.reserved) return status;
        site.max_tier = placement.tier - 1, site.has_large_clusters = status == CUDA_ERROR_INVALID_CLUSTER_SIZE;
        return is_claimed && site.has_large_clusters && tier_to_claim(site) > site.max_tier ? status : CUDA_SUCCESS;
    }
    site.has_been_issued = has_just_issued_ = true;
    done += placement.units, open_.is_one_turn = is_one_turn, open_.is_claimed |= is_claimed;
    if (owner && (open_.owners.empty() || open_.owners.back() != owner)) open_.owners.push_back(owner);
    if (is_alone || open_.time.expected_ns >= pace.piece_ns) close_piece();
    predict();
    return CUDA_SUCCESS;
}

// The smallest partitions consist of the SMs that no group of 8 has room for, so they cannot run a library's larger
// clusters. For such a launch the radio gives up some of the worst slot's SMs, but never more than a third.
int64_t Timeline::tier_to_claim(const Site& site) const {
    const auto worst = std::lower_bound(tiers_.begin(), tiers_.end() - 1, std::max(outlook_.worst, outlook_.reserved));
    if (!site.has_large_clusters || *worst <= site.max_tier) return *worst;
    const int64_t fitting = std::upper_bound(tiers_.begin(), worst, site.max_tier)[-1];
    return fitting >= outlook_.reserved && 3 * fitting >= 2 * *worst ? fitting : *worst;
}

bool Timeline::needs_idle_slots(const Site& site) const {
    return site.max_tier >= outlook_.reserved && !site.has_large_clusters && tier_to_claim(site) > site.max_tier;
}

// Nothing else can time such a launch. So its first run gets the longest gap between slots that comes soon.
Placement Timeline::place_trial(const Work& work) const {
    const int64_t waited_ns = postponed_ns_ ? outlook_.now_ns - postponed_ns_ : 0;
    const int64_t gap_ns = std::max(kShortestTrialNs, kLongestTrialNs - waited_ns / 25);
    Site assumed(gap_ns / 2, true, num_sms_);
    assumed.max_tier = work.site.max_tier;
    const Work trial{assumed, work.shape, work.units, work.has_gates};
    const Placement placement = Placer(tiers_, num_sms_, outlook_, cursor_, accounts_.response(), trial).place();
    return placement.action == Placement::kClaim ? Placement{Placement::kPostpone} : placement;
}

Placement Timeline::claim_for(const Work& work) {
    const int64_t tier = tier_to_claim(work.site);
    if (outlook_.worst > outlook_.reserved && claim_.tier != tier) {
        // The radio will launch on that tier from now on, so no work may be left on any of its SMs.
        const auto overlaps = [&](const Piece& each) { return each.tier < tier && !each.parts.empty(); };
        if (overlaps(open_) || std::any_of(pieces_.begin(), pieces_.end(), overlaps)) return {Placement::kPostpone};
        set_claim(claim_, tier);
        outlook_.read(table_, claims_, claim_, now_ns(), num_sms_);
    }
    return Placer(tiers_, num_sms_, outlook_, cursor_, accounts_.response(), work).place_claimed(tier);
}

void Timeline::wait(const Placement& placement) {
    const Outlook::Slot& slot = *placement.slot;
    const auto word = [&](uint64_t offset) { return reinterpret_cast<const unsigned*>(holds_ + offset); };
    const auto on_gpu = [&](int64_t time_ns) { return static_cast<unsigned long long>(time_ns + gpu_offset_ns_); };
    move_to(placement.tier);
    const Condition condition =
        placement.is_for_hold ? Condition{word(kReleased), unsigned(slot.hold), 1u << 31, on_gpu(slot.hold_lapse_ns)}
                              : Condition{word(ended_offset(slot.number)), unsigned(slot.signal), slot.signal != 0,
                                          on_gpu(slot.lapse_ns)};
    close_piece(placement.next_tier, condition, end_of(slot, placement.is_for_hold));
    (placement.is_for_hold ? cursor_.passed_holds : cursor_.passed_slots).add(slot);
    predict();
}

void Timeline::move_to(int64_t tier) {
    if (written_tier_ != tier || (tier != cursor_.tier && !open_.parts.empty())) close_piece(tier);
    if (tier == cursor_.tier) return;
    if (!pieces_.empty()) {
        CHECKED(cuEventRecord, current().left, current().stream);
        CHECKED(cuStreamWaitEvent, beside(tier).stream, current().left, 0);
    }
    open_.tier = cursor_.tier = tier, open_.is_after_switch = true, previous_ = nullptr, ++tier_changes_;
    cursor_.moved_ns = outlook_.now_ns;
}

void Timeline::close_piece() {
    if (!open_.parts.empty()) close_piece(cursor_.tier);
}

void Timeline::close_piece(int64_t next_tier, Condition condition, Estimate waits_until) {
    Stamp* stamp = &(stamps_[size_t(num_markers_++) % kStamps] = {});
    Marker marker{stamp, written_tier_ == next_tier ? nullptr : reinterpret_cast<unsigned*>(tier_word_),
                  unsigned(next_tier), condition};
    void* values[] = {&marker};
    CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {}, {}};
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{
        1, 1, 1, 1, 1, 1, 0, current().stream, &early, can_start_early_ && previous_ && previous_->handle};
    CHECKED(cuLaunchKernelEx, &config, marker_.handle, values, nullptr);
    open_.stamp = stamp, open_.closed_ns = now_ns(), open_.waits_until = waits_until;
    pieces_.push_back(std::exchange(open_, {}));
    open_.parts.reserve(pieces_.back().parts.size());
    open_.tier = cursor_.tier, written_tier_ = next_tier;
    previous_ = condition.word ? nullptr : &marker_;
}

CUresult Timeline::issue(const Launch& launch, const Placement& placement, uint32_t first, bool is_claimed) {
    Function& function = *launch.function;
    const int64_t num_sms = num_sms_ - placement.tier;
    Estimate time = launch.site->time(launch.shape, num_sms, placement.units);
    if (placement.is_ungated) {
        const auto saved_ns = int64_t(double(time.expected_ns) * (1 - 1 / launch.site->gate_cost(num_sms)));
        time = {time.expected_ns - saved_ns, time.latest_ns - saved_ns};
    }
    ungated_ns_ = function.is(kGated) ? 0 : ungated_ns_ + time.expected_ns;
    if (has_flags_ && ungated_ns_ > kFlagGateEveryNs)
        ungated_ns_ = 0, close_piece(cursor_.tier, {reinterpret_cast<const unsigned*>(holds_ + kFlags), 0, 1, ~0ull});
    // A chained kernel lets the next start sooner than a program's own early launch counts on.
    const bool is_after_kernel = can_start_early_ && previous_ && previous_->handle;
    const bool is_early =
        is_after_kernel &&
        (launch.may_chain || (first ? function.is(kChained) : launch.is_programmatic && !previous_->is(kChained)));
    if (const CUresult status = launch.issue(
            {current().stream, unsigned(num_sms), first, first + placement.units, is_early, placement.is_ungated}))
        return status;
    const bool ignores_holds =
        !is_gated_ || launch.is_unsteady || (is_claimed && launch.site->is_timed() && !has_flags_);
    open_.add({launch.site, &function, launch.shape, placement.units, time,
               function.is(kGated) ? kInKernel
               : ignores_holds     ? kUngated
                                   : kAtLaunch,
               placement.is_ungated},
              last_issue_ns_ = now_ns());
    previous_ = &function;
    return CUDA_SUCCESS;
}

bool Timeline::drain(int64_t timeout_ns) {
    close_piece();
    postponed_ns_ = 0;
    // The last marker writes its stamp a moment before it ends.
    return poll_until([&] { return poll(), is_idle() && is_finished(current().stream); }, timeout_ns);
}

}  // namespace cotenant
