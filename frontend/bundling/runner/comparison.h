#pragma once

#include <executorch/extension/tensor/tensor.h>

#include <string>

namespace ptekit::check {

// The elements of a tensor on the host, with its last axis moving fastest.
std::vector<long double> values_of(const executorch::aten::Tensor& tensor);

// The largest difference, over the largest expected value. Integers, infinities and NaNs must be equal.
double error_between(const std::vector<long double>& actual, const std::vector<long double>& expected, bool is_exact);

// As in `1x3x8:Float`.
std::string type_of(const executorch::aten::Tensor& tensor);

}  // namespace ptekit::check
