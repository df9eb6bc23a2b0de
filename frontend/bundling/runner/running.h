// Runs programs on ExecuTorch's runtime.
#pragma once

#include "frontend/bundling/runner/plan.h"

namespace ptekit::check {

// Each of these functions loads the runtime's libraries, and may abort. They throw on any other failure.

// Makes each call of the samples once, in order.
Finding compare_with_samples(const Trial& trial);

// Makes the calls of each pass with capture on. Only the calls that the last pass replayed get `replayed`.
Finding compare_replayed(const Trial& trial);

// Returns the seconds of each replayed run, as `replayed`.
Finding time_replayed(const Trial& trial, int runs);

// Returns the seconds of each run, for each trial and call. The trials' runs are interleaved.
std::vector<Finding> time_interleaved(const std::vector<Trial>& trials, int runs);

}  // namespace ptekit::check
