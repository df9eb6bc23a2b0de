#include "tests/runtime/fake_device.h"

#include <executorch/runtime/platform/runtime.h>

#include <cstdlib>
#include <cstring>
#include <utility>

namespace ptekit::testing {

std::string cuda(DeviceIndex index) { return "cuda:" + std::to_string(index); }

FakeCuda& FakeCuda::instance() {
  static FakeCuda* const allocator = [] {
    executorch::runtime::runtime_init();
    auto* made = new FakeCuda;
    executorch::runtime::register_device_allocator(made);
    return made;
  }();
  return *allocator;
}

std::string FakeCuda::device_of(const void* pointer) const {
  const char* address = static_cast<const char*>(pointer);
  auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) {
    return "cpu";
  }
  const auto& [start, block] = *std::prev(after);
  return address < start + block.bytes ? cuda(block.index) : "cpu";
}

std::vector<FakeCuda::Copy> FakeCuda::take_copies() { return std::exchange(copies_, {}); }

Result<void*> FakeCuda::allocate(size_t bytes, DeviceIndex index, size_t alignment) {
  void* pointer = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  // Floats start as NaN, so that reading what nothing wrote shows.
  std::memset(pointer, 0xFF, bytes);
  blocks_[static_cast<char*>(pointer)] = {bytes, index};
  return pointer;
}

void FakeCuda::deallocate(void* pointer, DeviceIndex) {
  blocks_.erase(static_cast<char*>(pointer));
  std::free(pointer);
}

Error FakeCuda::copy_host_to_device(void* to, const void* from, size_t bytes, DeviceIndex index) {
  return copy(to, from, {"cpu", cuda(index), bytes});
}

Error FakeCuda::copy_device_to_host(void* to, const void* from, size_t bytes, DeviceIndex index) {
  return copy(to, from, {cuda(index), "cpu", bytes});
}

executorch::runtime::etensor::DeviceType FakeCuda::device_type() const {
  return executorch::runtime::etensor::DeviceType::CUDA;
}

Error FakeCuda::copy(void* to, const void* from, const Copy& expected) {
  for (size_t offset : {size_t{0}, expected.bytes ? expected.bytes - 1 : 0}) {
    if (device_of(static_cast<const char*>(from) + offset) != expected.source ||
        device_of(static_cast<char*>(to) + offset) != expected.destination) {
      return Error::InvalidArgument;
    }
  }
  std::memcpy(to, from, expected.bytes);
  copies_.push_back(expected);
  return Error::Ok;
}

}  // namespace ptekit::testing
