// Checks the accelerator on numbers worked out by hand. micronpu_test.py runs whole programs on the delegate.
#include "backends/micronpu/runtime/accelerator.h"

#include <gtest/gtest.h>

#include <memory>

namespace ptekit::micronpu {
namespace {

// Returns a row of elements whose integers, less the zero point, are their values.
Operand row(int32_t offset, int32_t width, int32_t zero) { return {offset, 1, 1, 1, width, zero, -128, 127, 1.0f}; }

// Computes (x[i - 1] + 2 * x[i] + 1) / 2 over four elements, with padding before the first.
Command convolution() {
  Command command{};
  command.instruction.opcode = Opcode::Convolve;
  command.instruction.groups = 1;
  command.instruction.inputs[0] = row(0, 4, /*zero=*/5);
  command.instruction.result = row(16, 4, /*zero=*/10);
  command.instruction.window = {/*size=*/{1, 2}, /*stride=*/{1, 1}, /*padding=*/{0, 1}, /*dilation=*/{1, 1}};
  command.weight = {1, 2};
  command.table = {{/*bias=*/1, /*multiplier=*/1 << 30, /*shift=*/31}};
  return command;
}

std::vector<float> run(const Command& command, const std::vector<float>& input) {
  const auto device = std::make_unique<Accelerator>();
  std::vector<float> output(command.instruction.result.size());
  device->load(input.data(), command.instruction.inputs[0]);
  device->run(command);
  device->store(command.instruction.result, output.data());
  return output;
}

TEST(Accelerator, PadsWithZeroRoundsTiesUpwardAndSaturates) {
  ASSERT_TRUE(is_valid(convolution()));
  // The exact results are 2.5, -2.5, 118.5 and 183.5, and the grid ends at 117.
  EXPECT_EQ(run(convolution(), {2, -4, 120, 500}), (std::vector<float>{3, -2, 117, 117}));
}

TEST(Accelerator, PaddingNeverWinsAMaxPool) {
  Command command = convolution();
  command.instruction.opcode = Opcode::MaxPool;
  command.table = {{/*bias=*/0, /*multiplier=*/1 << 30, /*shift=*/30}};
  ASSERT_TRUE(is_valid(command));
  EXPECT_EQ(run(command, {-7, -9, -8, 3}), (std::vector<float>{-7, -7, -8, 3}));
}

TEST(Accelerator, RefusesWhatWouldLeaveItsMemory) {
  const std::vector<void (*)(Command&)> damages = {
      [](Command& command) { command.instruction.result.offset = kScratchBytes - 3; },
      [](Command& command) { command.instruction.inputs[0].offset = -1; },
      [](Command& command) { command.instruction.result.images = 2; },
      [](Command& command) { command.instruction.groups = 0; },
      [](Command& command) { command.instruction.opcode = Opcode{7}; },
      [](Command& command) { command.weight.pop_back(); },
      [](Command& command) { command.table.clear(); },
      [](Command& command) { command.table[0].shift = 64; },
  };
  for (size_t index = 0; index < damages.size(); ++index) {
    Command command = convolution();
    damages[index](command);
    EXPECT_FALSE(is_valid(command)) << "damage " << index;
  }
}

}  // namespace
}  // namespace ptekit::micronpu
