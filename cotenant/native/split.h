// As gc/pairs.py. The halves of one step are nested, but not in those of the other, so a host keeps to one.
#pragma once

namespace cotenant {

constexpr int kTierStep = 8;

// The flags of cuDevSmResourceSplitByCount. 1 is CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING.
constexpr unsigned split_flags(int step = kTierStep) { return step % kTierStep ? 1 : 0; }

}  // namespace cotenant
