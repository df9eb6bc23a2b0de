#include "backends/micronpu/runtime/accelerator.h"

#include <algorithm>
#include <cmath>

namespace ptekit::micronpu {
namespace {

constexpr int kAddFractionBits = 12;
constexpr int64_t kLargestWindow = 1 << 22;
// This is less than any int8 minus any zero point.
constexpr int64_t kBelowAll = -256;

// Divides by a power of two, to the nearest and with ties upward.
int64_t shifted(int64_t value, int shift) { return (value + (int64_t{1} << (shift - 1))) >> shift; }

int64_t rescaled(int32_t value, const TableRow& row) { return shifted(int64_t{value} * row.multiplier, row.shift); }

bool is_int8(int32_t value) { return -128 <= value && value <= 127; }

bool is_in_scratch(const Operand& operand) {
  int64_t size = 1;
  for (int32_t length : {operand.images, operand.channels, operand.height, operand.width}) {
    size *= length;
    if (length < 1 || size > kScratchBytes) {
      return false;
    }
  }
  const bool has_grid = is_int8(operand.zero) && is_int8(operand.low) && is_int8(operand.high);
  return has_grid && operand.low <= operand.high && operand.offset >= 0 && operand.offset + size <= kScratchBytes;
}

bool is_valid_reduction(const Command& command) {
  const Instruction& instruction = command.instruction;
  const Operand &input = instruction.inputs[0], &result = instruction.result;
  const int32_t* size = instruction.window.size;
  const int64_t area = int64_t{size[0]} * size[1];
  if (size[0] < 1 || size[1] < 1 || area > kLargestWindow || input.images != result.images) {
    return false;
  }
  if (instruction.opcode != Opcode::Convolve) {
    return input.channels == result.channels && command.table.size() == 1;
  }
  const int32_t groups = instruction.groups;
  return groups > 0 && input.channels % groups == 0 && result.channels % groups == 0 &&
         command.table.size() == size_t(result.channels) &&
         command.weight.size() == size_t(area * result.channels * (input.channels / groups));
}

}  // namespace

bool is_valid(const Command& command) {
  const Operand &left = command.instruction.inputs[0], &right = command.instruction.inputs[1];
  const Operand& result = command.instruction.result;
  for (const TableRow& row : command.table) {
    if (row.shift < 1 || row.shift > 62) {
      return false;
    }
  }
  switch (command.instruction.opcode) {
    case Opcode::Load:
      return is_in_scratch(result);
    case Opcode::Store:
      return is_in_scratch(left);
    case Opcode::Add:
      return is_in_scratch(left) && is_in_scratch(right) && is_in_scratch(result) && command.table.size() == 2 &&
             left.size() == result.size() && right.size() == result.size();
    case Opcode::Convolve:
    case Opcode::SumPool:
    case Opcode::MaxPool:
    case Opcode::Rescale:
      return is_in_scratch(left) && is_in_scratch(result) && is_valid_reduction(command);
  }
  return false;
}

void Accelerator::load(const float* values, const Operand& result) {
  for (int64_t index = 0; index < result.size(); ++index) {
    // `fmax` makes a NaN the least integer.
    const float steps = std::fmin(std::fmax(std::nearbyint(values[index] * result.factor), -256.0f), 256.0f);
    write(result, index, static_cast<int64_t>(steps));
  }
}

void Accelerator::store(const Operand& input, float* values) const {
  for (int64_t index = 0; index < input.size(); ++index) {
    values[index] = static_cast<float>(read(input, index)) * input.factor;
  }
}

void Accelerator::run(const Command& command) {
  const Instruction& instruction = command.instruction;
  const Operand& result = instruction.result;
  for (int64_t index = 0; index < result.size(); ++index) {
    if (instruction.opcode == Opcode::Add) {
      const int64_t left = rescaled(read(instruction.inputs[0], index), command.table[0]);
      const int64_t right = rescaled(read(instruction.inputs[1], index), command.table[1]);
      write(result, index, shifted(left + right, kAddFractionBits));
      continue;
    }
    const int64_t line = index / result.width;
    const int64_t plane = line / result.height;
    const int64_t channel = plane % result.channels;
    const int32_t sum =
        reduce_window(command, plane / result.channels, channel, line % result.height, index % result.width);
    const TableRow& row = command.table[instruction.opcode == Opcode::Convolve ? channel : 0];
    write(result, index, rescaled(static_cast<int32_t>(int64_t{sum} + row.bias), row));
  }
}

int32_t Accelerator::read(const Operand& input, int64_t index) const {
  return scratch_[input.offset + index] - input.zero;
}

void Accelerator::write(const Operand& result, int64_t index, int64_t steps) {
  const int64_t saturated = std::clamp<int64_t>(steps + result.zero, result.low, result.high);
  scratch_[result.offset + index] = static_cast<int8_t>(saturated);
}

int32_t Accelerator::reduce_window(const Command& command, int64_t image, int64_t channel, int64_t row,
                                   int64_t column) const {
  const Instruction& instruction = command.instruction;
  const Operand& input = instruction.inputs[0];
  const Window& window = instruction.window;
  const bool has_weight = instruction.opcode == Opcode::Convolve;
  const bool is_max = instruction.opcode == Opcode::MaxPool;
  // A pool has a group for each channel.
  const int64_t groups = has_weight ? instruction.groups : input.channels;
  const int64_t depth = input.channels / groups;
  const int64_t first_plane = image * input.channels + channel / (instruction.result.channels / groups) * depth;

  int64_t accumulator = is_max ? kBelowAll : 0;
  int64_t tap = channel * depth * window.size[0] * window.size[1];
  for (int64_t plane = first_plane; plane < first_plane + depth; ++plane) {
    for (int64_t down = 0; down < window.size[0]; ++down) {
      for (int64_t across = 0; across < window.size[1]; ++across, ++tap) {
        const int64_t y = row * window.stride[0] + down * window.dilation[0] - window.padding[0];
        const int64_t x = column * window.stride[1] + across * window.dilation[1] - window.padding[1];
        if (y < 0 || y >= input.height || x < 0 || x >= input.width) {
          continue;
        }
        const int64_t value = read(input, (plane * input.height + y) * input.width + x);
        const int64_t term = has_weight ? value * command.weight[tap] : value;
        accumulator = is_max ? std::max(accumulator, term) : accumulator + term;
      }
    }
  }
  return static_cast<int32_t>(accumulator);
}

}  // namespace ptekit::micronpu
