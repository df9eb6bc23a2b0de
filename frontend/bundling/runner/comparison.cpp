#include "frontend/bundling/runner/comparison.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace ptekit::check {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;

// Returns the elements in row-major order. A 16-bit float is converted by way of `Wide`.
template <typename Element, typename Wide = Element>
std::vector<long double> elements(const Tensor& tensor) {
  std::vector<long double> values(tensor.numel());
  for (size_t index = 0; index < values.size(); ++index) {
    size_t offset = 0;
    size_t rest = index;
    for (auto axis = tensor.dim(); axis-- > 0; rest /= tensor.size(axis)) {
      offset += rest % tensor.size(axis) * tensor.strides()[axis];
    }
    values[index] = static_cast<Wide>(tensor.const_data_ptr<Element>()[offset]);
  }
  return values;
}

}  // namespace

std::vector<long double> values_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float: return elements<float>(tensor);
    case ScalarType::Double: return elements<double>(tensor);
    case ScalarType::Half: return elements<executorch::aten::Half, float>(tensor);
    case ScalarType::BFloat16: return elements<executorch::aten::BFloat16, float>(tensor);
    case ScalarType::Long: return elements<int64_t>(tensor);
    case ScalarType::Int: return elements<int32_t>(tensor);
    case ScalarType::Short: return elements<int16_t>(tensor);
    case ScalarType::Char: return elements<int8_t>(tensor);
    case ScalarType::Byte:
    case ScalarType::Bool: return elements<uint8_t>(tensor);
    default: throw std::runtime_error("cannot compare " + type_of(tensor));
  }
}

double error_between(const std::vector<long double>& actual, const std::vector<long double>& expected, bool is_exact) {
  // A float of this magnitude is taken for a mask's fill value, which would dwarf all others.
  constexpr long double kMaskMagnitude = 1e30;
  long double gap = 0;
  long double largest = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    const long double got = actual[index];
    const long double wanted = expected[index];
    if (!is_exact && std::fabs(wanted) < kMaskMagnitude && std::isfinite(got)) {
      gap = std::max(gap, std::fabs(got - wanted));
      largest = std::max(largest, std::fabs(wanted));
    } else if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) {
      return INFINITY;
    }
  }
  return gap / (largest ? largest : 1);
}

std::string type_of(const Tensor& tensor) {
  std::string text;
  for (const auto size : tensor.sizes()) {
    text += (text.empty() ? "" : "x") + std::to_string(size);
  }
  return text + ":" + executorch::runtime::toString(tensor.scalar_type());
}

}  // namespace ptekit::check
