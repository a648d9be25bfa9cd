// The choice of a tier and a hold for one slot. sizer/choice.py is the same in Python, and explains it.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace cotenant {

inline double speed(double share) {
    constexpr double kComputeShare = 0.3, kSaturatingShare = 0.6;
    return share / (kComputeShare + (1 - kComputeShare) * std::max(share, kSaturatingShare));
}

struct Curve {
    std::vector<std::array<double, 3>> terms;  // for each kind: set-up, SM-parallel, SM-insensitive
    double reserve_us = 0;

    double median_us(const uint32_t* counts, int64_t tier) const {
        double setup = 0, parallel = 0, serial = 0;
        for (size_t kind = 0; kind < terms.size(); ++kind) {
            if (!counts[kind]) continue;
            setup = std::max(setup, terms[kind][0]);
            parallel += counts[kind] * terms[kind][1];
            serial += counts[kind] * terms[kind][2];
        }
        return setup + parallel / double(tier) + serial;
    }
};

struct Choice {
    int64_t tier = 0;
    bool hold = false;
};

struct Sizer {
    Curve unheld, held, critical;
    std::vector<int64_t> tiers;
    std::vector<bool> holds;
    double total_sms = 0, slot_us = 0, deadline_us = 0;

    double tail_us(const uint32_t* counts, Choice choice) const {
        const Curve& curve = choice.hold ? held : unheld;
        return curve.median_us(counts, choice.tier) + curve.reserve_us;
    }

    Choice choose(const uint32_t* counts) const {
        Choice best;
        double best_excess = 0, best_kept = 0;
        for (const int64_t tier : tiers) {
            for (const bool hold : holds) {
                const double excess = std::max(0.0, tail_us(counts, {tier, hold}) - deadline_us);
                const double stopped = hold ? std::min(1.0, critical.median_us(counts, tier) / slot_us) : 0;
                const double kept = speed(1 - double(tier) / total_sms) * (1 - stopped);
                if (!best.tier || excess < best_excess || (excess == best_excess && kept > best_kept))
                    best = {tier, hold}, best_excess = excess, best_kept = kept;
            }
        }
        return best;
    }
};

}  // namespace cotenant
