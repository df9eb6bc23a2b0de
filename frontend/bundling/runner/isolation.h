// Keeps a crash of the runtime from ending the whole check.
#pragma once

#include <functional>

#include "frontend/bundling/runner/plan.h"

namespace ptekit::check {

// Does the work in a child process, since the runtime aborts on some errors. It returns `count` findings.
// If the work throws or crashes, each of them has that as its fault.
std::vector<Finding> in_child(size_t count, const std::function<std::vector<Finding>()>& work);

}  // namespace ptekit::check
