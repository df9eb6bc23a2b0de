#include "backends/demo/runtime/demo_delegate.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace ptekit::demo {
namespace {

using namespace executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::SizesType;

struct Instruction {
  std::string op;
  std::vector<size_t> reads;
  size_t writes;
};
using Instructions = std::vector<Instruction>;

struct Value {
  std::vector<SizesType> sizes;
  std::vector<float> data;
};

std::optional<Instruction> parse_instruction(const std::string& text) {
  char op[32], reads[32];
  size_t writes;
  const char* format = "op:demo::%31[^,], numel:%*d, dtype:torch.float32<debug_handle>%*d in:%31[0-9 ]out:%zu";
  if (std::sscanf(text.c_str(), format, op, reads, &writes) != 3) {
    return std::nullopt;
  }
  Instruction instruction{op, {}, writes};
  std::istringstream slots(reads);
  for (size_t slot; slots >> slot;) {
    instruction.reads.push_back(slot);
  }
  return instruction;
}

// Returns the operator's result, or nothing if the operator is unknown or its operands do not suit it.
std::optional<Value> compute(const std::string& op, const std::vector<const Value*>& operands) {
  if (op == "aten.sin.default" && operands.size() == 1) {
    Value result = *operands[0];
    for (float& element : result.data) {
      element = std::sin(element);
    }
    return result;
  }
  if (operands.size() != 2) {
    return std::nullopt;
  }
  const Value &left = *operands[0], &right = *operands[1];
  if (op == "aten.add.Tensor" && left.sizes == right.sizes) {
    Value result = left;
    for (size_t i = 0; i < result.data.size(); ++i) {
      result.data[i] += right.data[i];
    }
    return result;
  }
  if (op == "aten.mm.default" && left.sizes.size() == 2 && right.sizes.size() == 2 &&
      left.sizes[1] == right.sizes[0]) {
    const size_t rows = left.sizes[0], inner = left.sizes[1], columns = right.sizes[1];
    Value result{{left.sizes[0], right.sizes[1]}, std::vector<float>(rows * columns)};
    for (size_t row = 0; row < rows; ++row) {
      for (size_t k = 0; k < inner; ++k) {
        for (size_t column = 0; column < columns; ++column) {
          result.data[row * columns + column] += left.data[row * inner + k] * right.data[k * columns + column];
        }
      }
    }
    return result;
  }
  return std::nullopt;
}

bool is_float_tensor(Span<EValue*> args, size_t slot) {
  return slot < args.size() && args[slot]->isTensor() && args[slot]->toTensor().scalar_type() == ScalarType::Float;
}

class DemoDelegate final : public BackendInterface {
 public:
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* blob, ArrayRef<CompileSpec>) const override {
    std::istringstream text(std::string(static_cast<const char*>(blob->data()), blob->size()));
    blob->Free();
    size_t count = 0;
    std::string field;
    ET_CHECK_OR_RETURN_ERROR(text >> count && std::getline(text, field, '#') && field == "version:0",
                             DelegateInvalidCompatibility, "This is not version 0 of the demo format");
    auto instructions = std::make_unique<Instructions>();
    while (std::getline(text, field, '#')) {
      auto instruction = parse_instruction(field);
      ET_CHECK_OR_RETURN_ERROR(instruction, InvalidProgram, "Cannot read the instruction '%s'", field.c_str());
      instructions->push_back(*instruction);
    }
    ET_CHECK_OR_RETURN_ERROR(instructions->size() == count, InvalidProgram, "Expected %zu instructions", count);
    return instructions.release();
  }

  // `args` holds the inputs, then the outputs.
  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> args) const override {
    std::map<size_t, Value> slots;
    for (const Instruction& instruction : *static_cast<Instructions*>(handle)) {
      std::vector<const Value*> operands;
      for (size_t slot : instruction.reads) {
        if (!slots.count(slot)) {
          ET_CHECK_OR_RETURN_ERROR(is_float_tensor(args, slot), InvalidArgument, "Slot %zu has no floats", slot);
          const auto& input = args[slot]->toTensor();
          const float* data = input.const_data_ptr<float>();
          slots[slot] = {{input.sizes().begin(), input.sizes().end()}, {data, data + input.numel()}};
        }
        operands.push_back(&slots[slot]);
      }
      auto result = compute(instruction.op, operands);
      ET_CHECK_OR_RETURN_ERROR(result, InvalidArgument, "Cannot run %s on these operands", instruction.op.c_str());
      if (instruction.writes < args.size()) {
        ET_CHECK_OR_RETURN_ERROR(is_float_tensor(args, instruction.writes), InvalidArgument, "An output has no floats");
        auto& output = args[instruction.writes]->toTensor();
        ET_CHECK_OK_OR_RETURN_ERROR(resize_tensor(output, {result->sizes.data(), result->sizes.size()}));
        std::copy(result->data.begin(), result->data.end(), output.mutable_data_ptr<float>());
      }
      slots[instruction.writes] = std::move(*result);
    }
    return Error::Ok;
  }

  void destroy(DelegateHandle* handle) const override { delete static_cast<Instructions*>(handle); }
};

}  // namespace

BackendInterface& delegate() {
  static DemoDelegate instance;
  return instance;
}

}  // namespace ptekit::demo
