// The accelerator, simulated on the CPU. backends/micronpu/instructions.py documents its structures.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ptekit::micronpu {

inline constexpr int64_t kScratchBytes = 512 * 1024;

enum class Opcode : int32_t { Load, Store, Convolve, SumPool, MaxPool, Rescale, Add };

struct Operand {
  int32_t offset;
  int32_t images, channels, height, width;
  int32_t zero, low, high;
  float factor;

  int64_t size() const { return int64_t{images} * channels * height * width; }
};

struct Window {
  int32_t size[2], stride[2], padding[2], dilation[2];
};

struct Instruction {
  Opcode opcode;
  int32_t argument, groups;
  Operand inputs[2], result;
  Window window;
  char weight_key[64], table_key[64];
};

struct Header {
  char magic[4];
  int32_t scratch_bytes, count;
};

struct TableRow {
  int32_t bias, multiplier, shift;
};

// An instruction with the constants that its keys name.
struct Command {
  Instruction instruction;
  std::vector<int8_t> weight;
  std::vector<TableRow> table;
};

// Says whether a command stays inside the scratch memory and its own constants. Only such a one may run.
bool is_valid(const Command& command);

class Accelerator {
 public:
  // The host does these two, which are the only steps that touch floats.
  void load(const float* values, const Operand& result);
  void store(const Operand& input, float* values) const;
  // Runs a command with any other opcode.
  void run(const Command& command);

 private:
  int32_t read(const Operand& input, int64_t index) const;
  void write(const Operand& result, int64_t index, int64_t steps);
  int32_t reduce_window(const Command& command, int64_t image, int64_t channel, int64_t row, int64_t column) const;

  std::array<int8_t, kScratchBytes> scratch_{};
};

}  // namespace ptekit::micronpu
