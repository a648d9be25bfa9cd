// Learns the share of the worst-case HBM contention that predictions may leave out, because the run's co-tenants cause
// less than the flooder. The share falls at once, and rises only when the worst slot has left the window.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

namespace cotenant {

// A slot's predicted time beside the flooder with no hold, and how much of that a hold would save.
// A slot with nothing to save is ignored.
struct Contention {
    double flooded_us = 0, saved_us = 0;
};

class ContentionDiscount {
public:
    static constexpr double kMost = 0.75;  // bounds the error

    ContentionDiscount() { blocks_.fill(kMost); }

    // Adds a finished slot. `needed_us` is the time that its prediction must still cover.
    void add(Contention predicted, double needed_us) {
        if (predicted.saved_us <= 0) return;
        block_ = std::min(block_, (predicted.flooded_us - needed_us) / predicted.saved_us);
        if (++slots_ % kBlockSlots) return;
        blocks_[slots_ / kBlockSlots % blocks_.size()] = block_, block_ = kMost;
        earlier_ = *std::min_element(blocks_.begin(), blocks_.end());
    }

    // Returns the discount, rounded down to a step so that choices do not waver.
    double share() const { return std::floor(kSteps * std::max(0.0, std::min(earlier_, block_))) / kSteps; }

private:
    // A rise in contention costs about a lookahead of slots, which must be far less than 0.1% of all the blocks' slots.
    static constexpr size_t kBlockSlots = 2048, kBlocks = 32;
    static constexpr double kSteps = 20;

    std::array<double, kBlocks> blocks_;
    size_t slots_ = 0;
    double block_ = kMost, earlier_ = 0;
};

}  // namespace cotenant
