// A fake libcuda and libcudart. Device memory is host memory, all work is synchronous, and each launch
// goes to Python.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

struct Allocation {
  size_t size;
  int device;
};

// A module holds one kernel, so it serves as its function too.
struct Module {
  const char* manifest;
  std::string name;
};

using Launcher = int (*)(const char* manifest, const char* name, const unsigned* shape, void** arguments);

constexpr uint32_t kFatBinaryMagic = 0xBA55ED50;
constexpr int kDeviceCount = 64;
Launcher launcher;
int simulated_sm;
thread_local int current_device;
// This is never destroyed, since the runtime frees memory as the process ends.
auto& allocations = *new std::map<const char*, Allocation>;

const std::pair<const char* const, Allocation>* find(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  auto entry = allocations.upper_bound(address);
  if (entry == allocations.begin()) {
    return nullptr;
  }
  --entry;
  return address <= entry->first + entry->second.size ? &*entry : nullptr;
}

template <typename Handle>
cudaError_t create(Handle* handle) {
  static uintptr_t last = 0x100;
  *handle = reinterpret_cast<Handle>(++last);
  return cudaSuccess;
}

} // namespace

extern "C" {

void ptekit_configure(Launcher new_launcher, int sm) {
  launcher = new_launcher;
  simulated_sm = sm;
}

// Says whether the bytes from `first` up to `end` lie in one allocation, on the device that runs the kernels.
bool ptekit_is_allocated(const char* first, const char* end) {
  const auto* entry = find(first);
  return entry && entry->second.device == current_device && end <= entry->first + entry->second.size;
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) {
  // The spare byte keeps one allocation's end from being the next one's start.
  if (posix_memalign(pointer, 256, size + 1) != 0) {
    return cudaErrorMemoryAllocation;
  }
  // As floats these are NaN, so a read of uninitialized memory shows in the result.
  memset(*pointer, 0xFF, size);
  allocations[static_cast<char*>(*pointer)] = {size, current_device};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer && !allocations.erase(static_cast<char*>(pointer))) {
    return cudaErrorInvalidValue;
  }
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  *pointer = malloc(size);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* pointer) {
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(
    void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind,
    cudaStream_t) {
  for (size_t row = 0; row < height; ++row) {
    memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const auto* entry = find(pointer)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = entry->second.device;
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) { return cudaMalloc(pointer, size); }
cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t size, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(pointer, size);
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, size, kind);
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) { return create(pool); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaDeviceGraphMemTrim(int) { return cudaSuccess; }

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDeviceCount;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = simulated_sm / 10;
  properties->minor = simulated_sm % 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? simulated_sm / 10
      : attribute == cudaDevAttrComputeCapabilityMinor    ? simulated_sm % 10
                                                          : 1;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

// Streams and events, which have nothing to wait for

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

// Kernels

// A fat binary is identified by its symbol, `__NAME_start`, and described in its library's manifest.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  Dl_info place;
  if (memcmp(image, &kFatBinaryMagic, sizeof kFatBinaryMagic) != 0 || !dladdr(image, &place) || !place.dli_sname) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  void* library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const auto* manifest = static_cast<const char*>(dlsym(library, "ptekit_manifest"));
  dlclose(library);
  if (!manifest) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  *module = reinterpret_cast<CUmodule>(new Module{manifest, place.dli_sname});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Module*>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned shared,
    CUstream, void** arguments, void**) {
  const auto* function = reinterpret_cast<Module*>(handle);
  const unsigned shape[] = {x, y, z, threads, shared};
  return static_cast<CUresult>(launcher(function->manifest, function->name.c_str(), shape, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction handle, void** arguments, void** extra) {
  return cuLaunchKernel(
      handle, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX, 1, 1,
      launch->sharedMemBytes, launch->hStream, arguments, extra);
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the simulated launch failed";
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

} // extern "C"
