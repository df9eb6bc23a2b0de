// The kernels of functions.yaml. Each notes that it ran.

#include <executorch/runtime/kernel/kernel_includes.h>

#include <numeric>
#include <optional>
#include <string>

namespace example {

std::string last_kernel;

namespace native {

using executorch::aten::ArrayRef;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::runtime::Error;
using executorch::runtime::KernelRuntimeContext;

template <typename T>
Tensor& multiply(const Tensor& self, const Tensor& other, Tensor& out) {
  for (int i = 0; i < out.numel(); ++i) {
    out.mutable_data_ptr<T>()[i] = self.const_data_ptr<T>()[i] * other.const_data_ptr<T>()[i];
  }
  return out;
}

Tensor& mul_float_matrices_out(KernelRuntimeContext&, const Tensor& self, const Tensor& other, Tensor& out) {
  last_kernel = __func__;
  return out.scalar_type() == ScalarType::Half ? multiply<executorch::aten::Half>(self, other, out)
                                               : multiply<float>(self, other, out);
}

Tensor& mul_out(KernelRuntimeContext& context, const Tensor& self, const Tensor& other, Tensor& out) {
  last_kernel = __func__;
  if (out.scalar_type() != ScalarType::Double) {
    context.fail(Error::NotSupported);
    return out;
  }
  return multiply<double>(self, other, out);
}

Tensor& neg_out(KernelRuntimeContext&, const Tensor& self, Tensor& out) {
  last_kernel = __func__;
  for (int i = 0; i < out.numel(); ++i) {
    out.mutable_data_ptr<float>()[i] = -self.const_data_ptr<float>()[i];
  }
  return out;
}

// Its key in functions.yaml has no `bias`, so it is never chosen for a call with one.
Tensor& scale_out(KernelRuntimeContext&, const Tensor& x, double factor, ArrayRef<int64_t> offsets,
                  const std::optional<Tensor>&, Tensor& out) {
  last_kernel = __func__;
  for (int i = 0; i < out.numel(); ++i) {
    out.mutable_data_ptr<float>()[i] =
        x.const_data_ptr<float>()[i] * factor + std::accumulate(offsets.begin(), offsets.end(), 0);
  }
  return out;
}

}  // namespace native
}  // namespace example
