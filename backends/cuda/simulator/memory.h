// The simulated GPU's memory, which is host memory.
#pragma once

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>

namespace ptekit::simulator {

enum class MemoryKind { kDevice, kGraph, kPinnedHost };

// A range of addresses. A graph reserves its ranges at capture, and they are live only between its allocation
// and free nodes. So a block lasts for as long as it is live or a graph refers to it.
class Block : public std::enable_shared_from_this<Block> {
 public:
  // Returns a block that is not live yet, or null if the host has no memory.
  static std::shared_ptr<Block> reserve(size_t size, int device, MemoryKind kind) {
    void* start = nullptr;
    // The spare byte keeps one block's end from being the next one's start.
    if (posix_memalign(&start, kAlignment, size + 1) != 0) {
      return nullptr;
    }
    return std::make_shared<Block>(static_cast<char*>(start), size, device, kind);
  }

  // Returns the block that holds an address, or null.
  static Block* holding(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    auto entry = by_start().upper_bound(address);
    if (entry == by_start().begin()) {
      return nullptr;
    }
    Block* block = (--entry)->second;
    return address <= block->start + block->size ? block : nullptr;
  }

  Block(char* start, size_t size, int device, MemoryKind kind) : start(start), size(size), device(device), kind(kind) {
    by_start()[start] = this;
  }

  ~Block() {
    by_start().erase(start);
    std::free(start);
  }

  void allocate() {
    // As floats these are NaN, so a read of uninitialized memory shows in the result.
    std::memset(start, 0xFF, size);
    self_while_live_ = shared_from_this();
  }

  // This may destroy the block.
  void free() { const auto last_reference = std::move(self_while_live_); }

  bool is_live() const { return self_while_live_ != nullptr; }

  char* const start;
  const size_t size;
  const int device;
  const MemoryKind kind;

 private:
  static constexpr size_t kAlignment = 256;

  static std::map<const char*, Block*>& by_start() {
    // This is never destroyed, since the runtime frees memory as the process ends.
    static auto& blocks = *new std::map<const char*, Block*>;
    return blocks;
  }

  std::shared_ptr<Block> self_while_live_;
};

// Returns the live block that holds all of `size` bytes, or null.
inline Block* live_block(const void* first, size_t size) {
  Block* block = Block::holding(first);
  const bool is_inside = block && static_cast<const char*>(first) + size <= block->start + block->size;
  return is_inside && block->is_live() ? block : nullptr;
}

} // namespace ptekit::simulator
