// Launches a built-in co-tenant's step again and again, through a timeline.
#pragma once
#include <map>

#include "timeline.h"

namespace cotenant {

class Repeater {
public:
    explicit Repeater(const Timeline::Setup& setup) : timeline(setup, cleanup_), is_gated_(setup.is_gated) {}

    // Appends a kernel to the step. `ranged` is its copy for ranges, or 0.
    void add(uintptr_t kernel, uintptr_t ranged, unsigned blocks, unsigned threads, unsigned shared_bytes,
             unsigned resident, std::vector<std::string> arguments) {
        Function& function = functions_[kernel];
        function = {"", is_gated_ ? kGated : 0u, CUfunction(kernel), CUfunction(ranged), {}, nullptr, shared_bytes};
        std::vector<void*> values;
        size_t offset = 0;
        for (std::string& argument : arguments) {
            function.parameters.push_back({offset, argument.size()});
            values.push_back(argument.data()), offset += argument.size();
        }
        const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, shared_bytes, nullptr, nullptr, 0};
        step_.push_back(kernel_launch(function, config, values.data(), resident, 0));
    }

    // Keeps the GPU busy for a while, or with `to_step_end` only until a whole step has been issued.
    void run(int64_t duration_ns, bool to_step_end) {
        for (const int64_t until_ns = now_ns() + duration_ns;
             now_ns() < until_ns && !(to_step_end && !next_ && !done_);) {
            const uint32_t before = done_;
            timeline.poll();
            check(timeline.advance(step_.at(next_), done_), "a launch");
            if (done_ == before) timeline.pause();
            if (done_ < step_[next_].shape.units) continue;
            done_ = 0, next_ = (next_ + 1) % step_.size();
            if (!next_) ++steps, last_step_ns = now_ns();
        }
    }

private:
    Cleanup cleanup_;

public:
    Timeline timeline;
    int64_t steps = 0, last_step_ns = now_ns();  // of those that have been issued

private:
    const bool is_gated_;
    std::map<uintptr_t, Function> functions_;
    std::vector<Launch> step_;
    size_t next_ = 0;
    uint32_t done_ = 0;
};

}  // namespace cotenant
