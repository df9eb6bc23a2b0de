// A fake libcuda and libcudart. Device memory is host memory, and each launch goes to Python. Work runs at once,
// unless its stream is being captured.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <utility>

#include "memory.h"
#include "streams.h"

using namespace ptekit::simulator;

namespace {

// A module holds one kernel, so it serves as its function too.
struct Module {
  const char* manifest;
  std::string name;
  // A launch may ask for this much dynamic shared memory. `cuFuncSetAttribute` changes it.
  unsigned allowed_shared_bytes = 48 * 1024;
};

struct Event {
  // Whether the event was last recorded during a capture, and the stream on which it was.
  bool is_captured = false;
  cudaStream_t stream = nullptr;
};

// `LaunchShape` in limits.py has the same fields.
struct LaunchShape {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  unsigned allowed_shared_bytes;
};

// Checks a launch and copies its arguments. Returns a ticket for it, or 0 if no GPU would accept it.
using LaunchReader = long (*)(const char* manifest, const char* name, const LaunchShape* shape, void** arguments);
// Runs a launch, and says whether it succeeded. Only a captured launch can be run again.
using LaunchRunner = bool (*)(long ticket, bool is_captured);

constexpr uint32_t kFatBinaryMagic = 0xBA55ED50;
constexpr int kDeviceCount = 64;
LaunchReader read_launch;
LaunchRunner run_launch;
int simulated_sm;
int shared_bytes_per_block;
thread_local int current_device;

template <typename Handle>
cudaError_t create(Handle* handle) {
  static uintptr_t last = 0x100;
  *handle = reinterpret_cast<Handle>(++last);
  return cudaSuccess;
}

Event& event_of(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }
Graph& graph_of(cudaGraph_t graph) { return *reinterpret_cast<Graph*>(graph); }
Node& node_of(cudaGraphNode_t node) { return *reinterpret_cast<Node*>(node); }

cudaError_t allocate_now(void** pointer, size_t size, MemoryKind kind) {
  if (const auto error = make_unsafe_call("an allocation outside a stream")) {
    return error;
  }
  const auto block = Block::reserve(size, current_device, kind);
  if (!block) {
    return cudaErrorMemoryAllocation;
  }
  block->allocate();
  *pointer = block->start;
  return cudaSuccess;
}

cudaError_t free_now(void* pointer) {
  if (!pointer) {
    return cudaSuccess;
  }
  Block* block = live_block(pointer, 0);
  if (!block || block->start != pointer) {
    return fail(cudaErrorInvalidValue, "memory was freed that is not allocated");
  }
  block->free();
  return cudaSuccess;
}

struct Range {
  const void* first;
  size_t size;
};

// Submits a copy or a fill. In a graph, the memory that it touches must still be there at each replay.
cudaError_t submit_transfer(
    cudaStream_t stream, cudaGraphNodeType type, const std::vector<Range>& ranges, const std::function<void()>& transfer) {
  const bool is_captured = capture_of(stream) != nullptr;
  for (const Range& range : ranges) {
    // CUDA records such a copy, and replays it on whatever has taken the memory's place.
    if (is_captured && range.size && !Block::holding(range.first)) {
      return refuse_if_capturing(stream, cudaErrorStreamCaptureUnsupported, "a copy of pageable host memory");
    }
  }
  const auto run = [=] {
    for (const Range& range : ranges) {
      if (is_captured && range.size && !live_block(range.first, range.size)) {
        return fail(cudaErrorIllegalAddress, "a graph copies or fills memory that is not allocated");
      }
    }
    transfer();
    return cudaSuccess;
  };
  return submit(stream, {type, run});
}

// An event that was recorded during a capture stands for a node of the graph, and the host cannot wait for it.
cudaError_t wait_on_host(cudaEvent_t event) {
  if (!event_of(event).is_captured) {
    return cudaSuccess;
  }
  const auto error = refuse_if_capturing(event_of(event).stream, cudaErrorCapturedEvent, "waiting for an event");
  return error ? error : fail(cudaErrorCapturedEvent, "the host waits for an event that belongs to a graph");
}

} // namespace

extern "C" {

void ptekit_configure(LaunchReader reader, LaunchRunner runner, int sm, int shared_bytes) {
  read_launch = reader;
  run_launch = runner;
  simulated_sm = sm;
  shared_bytes_per_block = shared_bytes;
}

// Says whether the bytes from `first` up to `end` lie in one allocation, on the device that runs the kernels.
bool ptekit_is_allocated(const char* first, const char* end) {
  const Block* block = live_block(first, end - first);
  return block && block->kind != MemoryKind::kPinnedHost && block->device == current_device;
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate_now(pointer, size, MemoryKind::kDevice); }
cudaError_t cudaMallocHost(void** pointer, size_t size) { return allocate_now(pointer, size, MemoryKind::kPinnedHost); }

cudaError_t cudaFree(void* pointer) {
  const auto error = make_unsafe_call("freeing memory outside a stream");
  return error ? error : free_now(pointer);
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  const auto block = Block::reserve(size, current_device, capture_of(stream) ? MemoryKind::kGraph : MemoryKind::kDevice);
  if (!block) {
    return cudaErrorMemoryAllocation;
  }
  *pointer = block->start;
  const auto run = [block] {
    block->allocate();
    return cudaSuccess;
  };
  return submit(stream, {cudaGraphNodeTypeMemAlloc, run, block});
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t size, cudaMemPool_t, cudaStream_t stream) {
  return cudaMallocAsync(pointer, size, stream);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  Block* block = Block::holding(pointer);
  if (capture_of(stream) && (!block || block->kind != MemoryKind::kGraph)) {
    return refuse_if_capturing(stream, cudaErrorInvalidValue, "freeing memory that no graph allocated");
  }
  const auto run = [pointer] { return free_now(pointer); };
  return submit(stream, {cudaGraphNodeTypeMemFree, run, block ? block->shared_from_this() : nullptr});
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return submit_transfer(stream, cudaGraphNodeTypeMemcpy, {{to, size}, {from, size}}, [=] { memmove(to, from, size); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, cudaStreamLegacy);
}

cudaError_t cudaMemcpy2DAsync(
    void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind,
    cudaStream_t stream) {
  const auto span = [&](size_t pitch) { return height ? (height - 1) * pitch + width : 0; };
  return submit_transfer(stream, cudaGraphNodeTypeMemcpy, {{to, span(to_pitch)}, {from, span(from_pitch)}}, [=] {
    for (size_t row = 0; row < height; ++row) {
      memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
    }
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return submit_transfer(stream, cudaGraphNodeTypeMemset, {{to, size}}, [=] { memset(to, value, size); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  const Block* block = Block::holding(pointer);
  if (block && block->kind == MemoryKind::kPinnedHost) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = const_cast<void*>(pointer);
  } else if (block) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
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

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDeviceSynchronize() {
  const auto any = [](cudaStream_t, const Capture&) { return true; };
  return invalidate_captures(any, cudaErrorStreamCaptureUnsupported, "synchronizing the device");
}

// Streams and events. Outside a capture they have nothing to wait for.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  create(stream);
  if (flags & cudaStreamNonBlocking) {
    non_blocking_streams.insert(*stream);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  captures.erase(stream);
  non_blocking_streams.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_legacy(stream)) {
    return use_legacy_stream("synchronizing the legacy stream");
  }
  return refuse_if_capturing(stream, cudaErrorStreamCaptureUnsupported, "synchronizing the stream");
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (!event_of(event).is_captured) {
    return refuse_if_capturing(stream, cudaErrorStreamCaptureIsolation, "waiting for work outside the graph");
  }
  if (event_of(event).stream != stream) {
    return fail(cudaErrorNotSupported, "the simulator cannot capture a graph from several streams");
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event_of(event) = {capture_of(stream) != nullptr, stream};
  return is_legacy(stream) ? use_legacy_stream("recording an event on the legacy stream") : cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return wait_on_host(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_on_host(event); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (is_legacy(stream)) {
    return fail(cudaErrorStreamCaptureUnsupported, "the legacy stream cannot be captured");
  }
  if (!captures.emplace(stream, Capture{mode}).second) {
    return fail(cudaErrorIllegalState, "the stream is being captured already");
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Capture* capture = capture_of(stream);
  *status = !capture            ? cudaStreamCaptureStatusNone
      : capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  auto entry = captures.extract(stream);
  if (!entry) {
    return fail(cudaErrorIllegalState, "the stream is not being captured");
  }
  if (entry.mapped().is_invalidated) {
    return fail(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture");
  }
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(entry.mapped().graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  if (!graph) {
    return fail(cudaErrorInvalidValue, "there is no graph to instantiate");
  }
  const bool frees_on_launch = flags & cudaGraphInstantiateFlagAutoFreeOnLaunch;
  *executable = reinterpret_cast<cudaGraphExec_t>(new Executable{graph_of(graph), frees_on_launch});
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (const auto error = refuse_if_capturing(stream, cudaErrorStreamCaptureUnsupported, "launching a graph")) {
    return error;
  }
  return submit(stream, {cudaGraphNodeTypeGraph, [=] { return reinterpret_cast<Executable*>(executable)->launch(); }});
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<Executable*>(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = nodes ? std::min(*count, graph_of(graph).size()) : graph_of(graph).size();
  for (size_t index = 0; nodes && index < *count; ++index) {
    nodes[index] = reinterpret_cast<cudaGraphNode_t>(&graph_of(graph)[index]);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = node_of(node).type;
  return cudaSuccess;
}

cudaError_t cudaGraphMemAllocNodeGetParams(cudaGraphNode_t node, cudaMemAllocNodeParams* parameters) {
  *parameters = {};
  parameters->dptr = node_of(node).block->start;
  parameters->bytesize = node_of(node).block->size;
  return cudaSuccess;
}

cudaError_t cudaGraphMemFreeNodeGetParams(cudaGraphNode_t node, void* pointer) {
  *static_cast<void**>(pointer) = node_of(node).block->start;
  return cudaSuccess;
}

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

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return CUDA_SUCCESS;
  }
  auto* function = reinterpret_cast<Module*>(handle);
  if (value < 0 || value > shared_bytes_per_block) {
    fail(
        cudaErrorInvalidValue,
        function->name + " asks for " + std::to_string(value) + " bytes of shared memory, and sm_" +
            std::to_string(simulated_sm) + " has " + std::to_string(shared_bytes_per_block));
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->allowed_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments, void**) {
  const auto* function = reinterpret_cast<Module*>(handle);
  const LaunchShape shape{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, function->allowed_shared_bytes};
  const long ticket = read_launch(function->manifest, function->name.c_str(), &shape, arguments);
  if (!ticket) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const bool is_captured = capture_of(stream) != nullptr;
  const auto run = [=] { return run_launch(ticket, is_captured) ? cudaSuccess : cudaErrorLaunchFailure; };
  // The driver and the runtime number these errors alike.
  return static_cast<CUresult>(submit(stream, {cudaGraphNodeTypeKernel, run}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction handle, void** arguments, void** extra) {
  return cuLaunchKernel(
      handle, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX, launch->blockDimY,
      launch->blockDimZ, launch->sharedMemBytes, launch->hStream, arguments, extra);
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the simulated launch failed";
  return CUDA_SUCCESS;
}

} // extern "C"
