#pragma once

#include <executorch/runtime/core/device_allocator.h>

#include <map>
#include <string>
#include <vector>

namespace ptekit::testing {

using executorch::runtime::Error;
using executorch::runtime::Result;
using executorch::runtime::etensor::DeviceIndex;

// A fake CUDA allocator that uses host memory, and rejects a pointer on the wrong side of a copy.
class FakeCuda final : public executorch::runtime::DeviceAllocator {
 public:
  struct Copy {
    std::string source, destination;
    size_t bytes;
  };

  // Returns the allocator, and registers it with the runtime on first use.
  static FakeCuda& instance();

  // Returns "cuda:N", or "cpu" for memory that is not this allocator's.
  std::string device_of(const void* pointer) const;
  size_t live_allocations() const { return blocks_.size(); }
  // Returns the copies made since the last call.
  std::vector<Copy> take_copies();

  Result<void*> allocate(size_t bytes, DeviceIndex index, size_t alignment = kDefaultAlignment) override;
  void deallocate(void* pointer, DeviceIndex index) override;
  Error copy_host_to_device(void* to, const void* from, size_t bytes, DeviceIndex index) override;
  Error copy_device_to_host(void* to, const void* from, size_t bytes, DeviceIndex index) override;
  executorch::runtime::etensor::DeviceType device_type() const override;

 private:
  struct Block {
    size_t bytes;
    DeviceIndex index;
  };

  Error copy(void* to, const void* from, const Copy& expected);

  std::map<const char*, Block> blocks_;
  std::vector<Copy> copies_;
};

std::string cuda(DeviceIndex index);

}  // namespace ptekit::testing
