// Connects the accelerator to ExecuTorch's runtime. Linking or loading this file registers the delegate.
#include <executorch/runtime/backend/interface.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <string_view>

#include "backends/micronpu/runtime/accelerator.h"

namespace ptekit::micronpu {
namespace {

using namespace executorch::runtime;
using Commands = std::vector<Command>;

// Copies the named data under a key into `elements`. An empty key leaves them empty.
template <typename Element>
Error fetch(const NamedDataMap* named_data, const char (&key)[64], std::vector<Element>& elements) {
  if (key[0] == 0) {
    return Error::Ok;
  }
  ET_CHECK_OR_RETURN_ERROR(named_data, NotFound, "The program's weights are missing");
  Result<FreeableBuffer> data = named_data->get_data(std::string_view(key, sizeof key));
  ET_CHECK_OR_RETURN_ERROR(data.ok(), NotFound, "The weight %.64s is missing", key);
  elements.resize(data->size() / sizeof(Element));
  std::memcpy(elements.data(), data->data(), elements.size() * sizeof(Element));
  return Error::Ok;
}

// Returns the elements of the argument that a load or a store moves, or null if it is not such a tensor.
float* floats_of(Span<EValue*> args, int32_t argument, const Operand& operand) {
  if (argument < 0 || size_t(argument) >= args.size() || !args[argument]->isTensor()) {
    return nullptr;
  }
  auto& tensor = args[argument]->toTensor();
  const bool fits = tensor.scalar_type() == executorch::aten::ScalarType::Float && tensor.numel() == operand.size();
  return fits ? tensor.mutable_data_ptr<float>() : nullptr;
}

class Delegate final : public BackendInterface {
 public:
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* payload,
                               ArrayRef<CompileSpec>) const override {
    const char* bytes = static_cast<const char*>(payload->data());
    Header header;
    ET_CHECK_OR_RETURN_ERROR(payload->size() >= sizeof header && std::memcmp(bytes, "mNP1", 4) == 0,
                             DelegateInvalidCompatibility, "This is not version 1 of the micronpu format");
    std::memcpy(&header, bytes, sizeof header);
    ET_CHECK_OR_RETURN_ERROR(header.count >= 0 && payload->size() == sizeof header + header.count * sizeof(Instruction),
                             InvalidProgram, "Error: the payload does not have %d instructions", header.count);

    auto commands = std::make_unique<Commands>(header.count);
    for (size_t index = 0; index < commands->size(); ++index) {
      Command& command = (*commands)[index];
      std::memcpy(&command.instruction, bytes + sizeof header + index * sizeof(Instruction), sizeof(Instruction));
      ET_CHECK_OK_OR_RETURN_ERROR(fetch(context.get_named_data_map(), command.instruction.weight_key, command.weight));
      ET_CHECK_OK_OR_RETURN_ERROR(fetch(context.get_named_data_map(), command.instruction.table_key, command.table));
      ET_CHECK_OR_RETURN_ERROR(is_valid(command), InvalidProgram, "Error: instruction %zu is invalid", index);
    }
    payload->Free();
    return commands.release();
  }

  // `args` holds the inputs, then the outputs.
  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> args) const override {
    // All delegates share the one device, and keep nothing in it between calls.
    static Accelerator device;
    static std::mutex in_use;
    const std::lock_guard lock(in_use);
    for (const Command& command : *static_cast<Commands*>(handle)) {
      const Instruction& instruction = command.instruction;
      const bool is_load = instruction.opcode == Opcode::Load;
      if (!is_load && instruction.opcode != Opcode::Store) {
        device.run(command);
        continue;
      }
      const Operand& operand = is_load ? instruction.result : instruction.inputs[0];
      float* floats = floats_of(args, instruction.argument, operand);
      ET_CHECK_OR_RETURN_ERROR(floats, InvalidArgument, "Argument %d has another type or size", instruction.argument);
      if (is_load) {
        device.load(floats, operand);
      } else {
        device.store(operand, floats);
      }
    }
    return Error::Ok;
  }

  void destroy(DelegateHandle* handle) const override { delete static_cast<Commands*>(handle); }
};

Delegate delegate;
// The id is the name of the Python class with `build`.
[[maybe_unused]] const Error registered = register_backend({"MicroNpuBackend", &delegate});

}  // namespace
}  // namespace ptekit::micronpu
