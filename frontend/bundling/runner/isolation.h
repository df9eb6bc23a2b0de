#pragma once

#include <functional>

#include "frontend/bundling/runner/plan.h"

namespace ptekit::check {

// Does the work in a child process, since the runtime aborts on some errors. A failure is each finding's fault.
std::vector<Finding> in_child(size_t count, const std::function<std::vector<Finding>()>& work);

}  // namespace ptekit::check
