// A Vulkan layer that gives the driver below it another GPU's name, limits and features, so that the runtime takes
// that GPU's paths. It ends the process at a texture or a buffer beyond those limits, and fills new memory with NaN.
// It declares the little of Vulkan's 64-bit ABI that it touches, so that it builds with no headers.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

using Handle = void*;
using Function = void (*)();
using GetProcAddr = Function (*)(Handle, const char*);

struct Chained {
  int32_t type;
  Chained* next;
};

struct Properties {
  uint32_t versions_and_ids[4];
  int32_t device_type;
  char name[256];
  uint8_t cache_id[16];
  alignas(8) uint32_t extent_1d;
  uint32_t extent_2d, extent_3d, unchanged[4], buffer_range;
};

struct ImageInfo : Chained {
  uint32_t flags, dimensions_less_one, format, extents[3];
};

struct MemoryInfo : Chained {
  uint64_t bytes;
};

struct Binding : Chained {
  uint64_t set;
  uint32_t number, first, count, kind;
  const void* images;
  const struct {
    uint64_t buffer, offset, range;
  }* buffers;
  const void* views;
};

// How the loader tells a layer what lies below it. A device's link has both functions, and an instance's the first.
struct Link {
  Link* below;
  GetProcAddr of_instance, of_device;
};

struct LinkInfo : Chained {
  int32_t purpose;
  Link* link;
};

// Values of VkStructureType.
constexpr int32_t kInstanceLink = 47;
constexpr int32_t kDeviceLink = 48;
constexpr int32_t k8BitStorageFeatures = 1000177000;
constexpr int32_t kFloat16Int8Features = 1000082000;
constexpr uint32_t kStorageBuffer = 7;
constexpr uint64_t kWholeSize = ~uint64_t{0};

// The runtime makes one instance and one device.
Handle instance;
GetProcAddr instance_below, device_below;

template <typename Result = void, typename... Arguments>
Result forward(Function function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

// Returns a number of the target's profile, which comes in an environment variable.
uint64_t setting(const char* variable) {
  return std::strtoull(std::getenv(variable), nullptr, 10);
}

// Ends the process if `asked` is beyond the limit in `variable`.
void enforce(const char* what, uint64_t asked, const char* variable) {
  if (asked <= setting(variable)) return;
  std::fprintf(stderr, "Error: %s of %llu is beyond the target's %s\n", what, static_cast<unsigned long long>(asked),
               std::getenv(variable));
  std::abort();
}

// Returns this layer's link, and advances the chain for the layer below.
Link* take_link(Chained* info, int32_t type) {
  while (info->type != type || static_cast<LinkInfo*>(info)->purpose != 0) info = info->next;
  Link*& first = static_cast<LinkInfo*>(info)->link;
  Link* ours = first;
  first = first->below;
  return ours;
}

int32_t CreateInstance(Chained* info, const void* allocator, Handle* created) {
  instance_below = take_link(info, kInstanceLink)->of_instance;
  const auto status = forward<int32_t>(instance_below(nullptr, "vkCreateInstance"), info, allocator, created);
  instance = *created;
  return status;
}

int32_t CreateDevice(Handle gpu, Chained* info, const void* allocator, Handle* created) {
  const Link* link = take_link(info, kDeviceLink);
  device_below = link->of_device;
  return forward<int32_t>(link->of_instance(instance, "vkCreateDevice"), gpu, info, allocator, created);
}

// Once the instance exists, looking these up may lead back to the top of the chain. So the first answers are kept.
Function properties_below, features_below;

void GetPhysicalDeviceProperties(Handle gpu, Properties* reported) {
  forward(properties_below, gpu, reported);
  std::snprintf(reported->name, sizeof reported->name, "%s", std::getenv("PTEKIT_DEVICE_NAME"));
  reported->device_type = setting("PTEKIT_DEVICE_TYPE");
  reported->extent_2d = std::min<uint64_t>(reported->extent_2d, setting("PTEKIT_DEVICE_2D"));
  reported->extent_3d = std::min<uint64_t>(reported->extent_3d, setting("PTEKIT_DEVICE_3D"));
  reported->buffer_range = std::min<uint64_t>(reported->buffer_range, setting("PTEKIT_DEVICE_BUFFER"));
}

void GetPhysicalDeviceFeatures2(Handle gpu, Chained* reported) {
  forward(features_below, gpu, reported);
  for (; reported; reported = reported->next) {
    auto* flags = reinterpret_cast<uint32_t*>(reported + 1);
    if (reported->type == k8BitStorageFeatures && !setting("PTEKIT_DEVICE_BYTE_STORAGE")) std::fill_n(flags, 3, 0);
    if (reported->type == kFloat16Int8Features && !setting("PTEKIT_DEVICE_FLOAT16")) flags[0] = 0;
  }
}

int32_t CreateImage(Handle device, const ImageInfo* info, const void* allocator, uint64_t* created) {
  const uint32_t longest = *std::max_element(info->extents, info->extents + 3);
  if (info->dimensions_less_one == 2) {
    enforce("a 3D texture", longest, "PTEKIT_DEVICE_3D");
  } else {
    enforce("a 2D texture", longest, "PTEKIT_DEVICE_2D");
  }
  return forward<int32_t>(device_below(device, "vkCreateImage"), device, info, allocator, created);
}

void UpdateDescriptorSets(Handle device, uint32_t count, const Binding* bindings, uint32_t copies, const void* copied) {
  std::for_each_n(bindings, count, [](const Binding& binding) {
    if (binding.kind != kStorageBuffer || binding.buffers->range == kWholeSize) return;
    enforce("a buffer", binding.buffers->range, "PTEKIT_DEVICE_BUFFER");
  });
  forward(device_below(device, "vkUpdateDescriptorSets"), device, count, bindings, copies, copied);
}

// Memory that the host cannot map is left as the driver gives it.
int32_t AllocateMemory(Handle device, const MemoryInfo* info, const void* allocator, uint64_t* created) {
  const auto status = forward<int32_t>(device_below(device, "vkAllocateMemory"), device, info, allocator, created);
  void* start = nullptr;
  if (status != 0 ||
      forward<int32_t>(device_below(device, "vkMapMemory"), device, *created, uint64_t{0}, kWholeSize, 0u, &start) != 0) {
    return status;
  }
  // A value with all bits set is NaN in float32 and in float16.
  std::fill_n(static_cast<uint8_t*>(start), info->bytes, 255);
  forward(device_below(device, "vkUnmapMemory"), device, *created);
  return status;
}

}  // namespace

#define OFFER(function) \
  if (wanted == "vk" #function) return reinterpret_cast<Function>(function)

extern "C" Function GetDeviceProcAddr(Handle device, const char* name) {
  const std::string_view wanted = name;
  OFFER(GetDeviceProcAddr);
  OFFER(CreateImage);
  OFFER(UpdateDescriptorSets);
  OFFER(AllocateMemory);
  return device_below(device, name);
}

extern "C" Function GetInstanceProcAddr(Handle caller, const char* name) {
  std::string_view wanted = name;
  if (wanted == "vkGetPhysicalDeviceFeatures2KHR") wanted.remove_suffix(3);
  OFFER(GetInstanceProcAddr);
  OFFER(GetDeviceProcAddr);
  OFFER(CreateInstance);
  OFFER(CreateDevice);
  const Function below = instance_below ? instance_below(caller, name) : nullptr;
  if (!below) return nullptr;
  if (wanted == "vkGetPhysicalDeviceProperties" && !properties_below) properties_below = below;
  if (wanted == "vkGetPhysicalDeviceFeatures2" && !features_below) features_below = below;
  OFFER(GetPhysicalDeviceProperties);
  OFFER(GetPhysicalDeviceFeatures2);
  return below;
}
