#include "runs.h"

#include <mutex>

#include "sharing_config.h"

namespace cotenant {
namespace {

constexpr int64_t kTinyNs = 5'000, kLongestRunNs = 100'000;  // on the whole card
constexpr ptrdiff_t kShortestRun = 8;
constexpr uint64_t kTimedRounds = 4;
constexpr uint64_t kBlocks = 1 << 14;  // many, so that a run's time may scale with the SMs

int64_t on_whole_card_ns(const Launch& launch, const Timeline& timeline) {
    return launch.site->time(launch.shape, timeline.num_sms(), launch.shape.units).expected_ns;
}

// While the GPU waits for the host, a kernel's timing shows only that it is shorter than the time between two launches.
// Where the radio raises flags, the timeline must be able to wait between any two kernels that have no gates.
bool is_tiny(const Launch& launch, const Timeline& timeline, int64_t launch_ns) {
    return launch.site && launch.site->is_timed() &&
           on_whole_card_ns(launch, timeline) < std::max(kTinyNs, 2 * launch_ns) &&
           (launch.function->is(kGated) || !SharingConfig::get().has_flags);
}

}  // namespace

std::shared_mutex& capture_mutex() {
    static auto& mutex = *new std::shared_mutex;
    return mutex;
}

Run::Run(const Launch* first, const Launch* end, const Timeline& timeline) : launch{}, first(first), end(end) {
    static Function &gated = *new Function{"runs of tiny kernels", kGated}, &ungated = *new Function{gated.name};
    launch.function = &gated, launch.shape = {1, kBlocks};
    for (const Launch* each = first; each != end; ++each) {
        if (!each->function->is(kGated)) launch.function = &ungated;
        launch.key = mixed(launch.key, each->key), launch.guess_ns += on_whole_card_ns(*each, timeline);
    }
    launch.issue = [this, &timeline](const Target& target) { return issue(target, timeline.context()); };
}

Run::~Run() {
    for (const auto& [stream, executable] : executables_) REAL(cuGraphExecDestroy)(executable);
}

// A capture takes so long that the placement is out of date after it.
CUresult Run::issue(const Target& target, CUcontext context) {
    if (const auto found = executables_.find(target.stream); found != executables_.end())
        return REAL(cuGraphLaunch)(found->second, target.stream);
    const std::unique_lock lock(capture_mutex(), std::try_to_lock);
    if (const CUgraphExec executable = lock ? capture(target, context) : nullptr)
        executables_[target.stream] = executable;
    else is_usable = false;
    return CUDA_ERROR_NOT_READY;
}

// Returns null if the driver refuses. A graph runs on the partition of the stream that it was captured on.
CUgraphExec Run::capture(const Target& target, CUcontext context) const {
    if (REAL(cuStreamBeginCapture)(target.stream, CU_STREAM_CAPTURE_MODE_RELAXED)) return nullptr;
    CUresult status = CUDA_SUCCESS;
    for (const Launch* each = first; each != end && !status; ++each) {
        const Function* previous = each == first ? nullptr : each[-1].function;
        const bool is_early =
            previous && previous->handle && (each->may_chain || (each->is_programmatic && !previous->is(kChained)));
        status = each->issue({target.stream, target.num_sms, 0, each->shape.units, is_early});
    }
    CUgraph graph;
    CUgraphExec executable;
    if (REAL(cuStreamEndCapture)(target.stream, &graph)) return nullptr;
    if (const Scope scope(context); !status) status = REAL(cuGraphInstantiate)(&executable, graph, 0);
    REAL(cuGraphDestroy)(graph);
    return status ? nullptr : executable;
}

void Runs::review(const Launch* first, const Launch* end, const Timeline& timeline, int64_t launch_ns) {
    const uint64_t past = rounds_++;
    if (past < kTimedRounds || past & (past - 1)) return;
    while (first != end) {
        if (const auto found = runs_.find(first); found != runs_.end()) {
            found->second.is_usable = true, first = found->second.end;
            continue;
        }
        const Launch* last = first;
        for (int64_t total_ns = 0; last != end && !runs_.count(last) && is_tiny(*last, timeline, launch_ns); ++last)
            if ((total_ns += on_whole_card_ns(*last, timeline)) > kLongestRunNs && last - first >= kShortestRun) break;
        if (last - first >= kShortestRun) runs_.try_emplace(first, first, last, timeline);
        first = std::max(last, first + 1);
    }
}

Run* Runs::at(const Launch* launch) {
    const auto found = runs_.find(launch);
    return found != runs_.end() && found->second.is_usable ? &found->second : nullptr;
}

}  // namespace cotenant
