// Formats the results of a check, as text and as JSON.
#pragma once

#include "frontend/bundling/runner/plan.h"

namespace ptekit::check {

std::string as_text(const Trial& trial, const Finding& finding);
std::string summary(const std::vector<Finding>& findings);
std::string as_json(const std::vector<Trial>& trials, const std::vector<Finding>& findings);

}  // namespace ptekit::check
