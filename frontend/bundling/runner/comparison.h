// Compares a program's outputs with its samples.
#pragma once

#include <executorch/extension/tensor/tensor.h>

#include <string>

namespace ptekit::check {

// Returns the elements of a tensor that is on the host, in row-major order.
std::vector<long double> values_of(const executorch::aten::Tensor& tensor);

// Returns the largest difference, relative to the largest expected value. Infinities and NaNs must match,
// as must every element if `is_exact`. Otherwise the error is infinite.
double error_between(const std::vector<long double>& actual, const std::vector<long double>& expected, bool is_exact);

// Returns a tensor's shape and dtype, as in `1x3x8:Float`.
std::string type_of(const executorch::aten::Tensor& tensor);

}  // namespace ptekit::check
