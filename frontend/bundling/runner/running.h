#pragma once

#include "frontend/bundling/runner/plan.h"

namespace ptekit::check {

// Each of these loads the runtime's libraries, and may abort. They throw on any other failure.

// Makes each call of the samples once, in order.
Finding compare_with_samples(const Trial& trial);

// For each trial and call, the seconds of each run. The trials take turns.
std::vector<Finding> time_in_turns(const std::vector<Trial>& trials, int runs);

}  // namespace ptekit::check
