// Runs the payloads of acme_backend.py.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

using namespace executorch::runtime;

// For each output, the position of the input that it is the ReLU of.
using Positions = std::vector<uint32_t>;

class AcmeDelegate final : public BackendInterface {
 public:
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* payload, ArrayRef<CompileSpec>) const override {
    auto* positions = new Positions(payload->size() / sizeof(uint32_t));
    std::memcpy(positions->data(), payload->data(), positions->size() * sizeof(uint32_t));
    return positions;
  }

  // `args` holds the inputs, then the outputs.
  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> args) const override {
    const Positions& positions = *static_cast<Positions*>(handle);
    const size_t input_count = args.size() - positions.size();
    for (size_t i = 0; i < positions.size(); ++i) {
      const auto& input = args[positions[i]]->toTensor();
      auto& output = args[input_count + i]->toTensor();
      ET_CHECK_OK_OR_RETURN_ERROR(resize_tensor(output, input.sizes()));
      const float* first = input.const_data_ptr<float>();
      std::transform(first, first + input.numel(), output.mutable_data_ptr<float>(),
                     [](float x) { return std::max(x, 0.0f); });
    }
    return Error::Ok;
  }

  void destroy(DelegateHandle* handle) const override { delete static_cast<Positions*>(handle); }
};

AcmeDelegate delegate;
[[maybe_unused]] const Error registered = register_backend({"AcmeBackend", &delegate});

}  // namespace
