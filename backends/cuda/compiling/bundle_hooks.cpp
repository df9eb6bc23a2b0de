// What a bundle's runner asks of a CUDA device. `NativeParts` describes these two functions.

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
