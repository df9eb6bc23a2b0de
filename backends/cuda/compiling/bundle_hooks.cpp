// What a bundle's runner asks of a CUDA device. `NativeParts` and `Replay` describe these functions.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>
#include <executorch/runtime/platform/platform.h>

#include <cstring>
#include <stdexcept>
#include <string>

// These come from libcudart, which is loaded first. Declaring them here spares needing its headers.
extern "C" int cudaDeviceSynchronize();
extern "C" int cudaGetDeviceProperties(void* properties, int device);

extern "C" void ptekit_wait_for_device() {
  if (const int status = cudaDeviceSynchronize()) {
    throw std::runtime_error("the GPU failed with CUDA error " + std::to_string(status));
  }
}

extern "C" const char* ptekit_device_name() {
  // This has room for a `cudaDeviceProp`, which starts with the name.
  alignas(16) static char properties[8192];
  if (const int status = cudaGetDeviceProperties(properties, 0)) {
    throw std::runtime_error("there is no GPU with a driver for CUDA 13: CUDA error " + std::to_string(status));
  }
  return properties;
}

namespace {

bool has_captured = false;
bool has_given_up = false;

// If a capture fails, the runtime goes on without a graph, and only its log says so.
void watch_log(
    et_timestamp_t time, et_pal_log_level_t level, const char* file, const char* function, size_t line,
    const char* message, size_t length) {
  if (std::strstr(message, "CUDA graph")) {
    has_captured |= std::strstr(message, "captured and instantiated") != nullptr;
    has_given_up |= std::strstr(message, "without a") || std::strstr(message, "disabled");
  }
  et_pal_emit_log_message(time, level, file, function, line, message, length);
}

}  // namespace

extern "C" void ptekit_enable_replay(const char* name) {
  using namespace executorch::runtime;
  register_pal(PalImpl::create(watch_log, "bundle_hooks.cpp"));
  BackendOptions<1> options;
  options.set_option("enable_cuda_graph_for_method", name);
  if (set_option("CudaBackend", options.view()) != Error::Ok) {
    throw std::runtime_error("the runtime does not take the option for CUDA graphs");
  }
}

extern "C" bool ptekit_is_replaying() { return has_captured && !has_given_up; }
