// The functions of AOTInductor's C interface that ExecuTorch's CUDA delegate calls, over a `ptekit::Library`.
//
// A call only allocates, launches and frees on its stream. So the delegate can capture it as a CUDA graph.

#include <cstdio>
#include <unordered_map>

#include <torch/csrc/inductor/aoti_runtime/constant_type.h>
#include <torch/csrc/inductor/aoti_runtime/interface.h>

namespace ptekit {
namespace {

void check(CUresult status) {
  if (status != CUDA_SUCCESS) {
    const char* message = "unknown";
    cuGetErrorString(status, &message);
    throw std::runtime_error(std::string("CUDA driver error: ") + message);
  }
}

void require(bool condition, const char* message) {
  if (!condition) {
    throw std::runtime_error(message);
  }
}

// Returns another handle to the same memory.
RAIIAtenTensorHandle share(AtenTensorHandle tensor) {
  AtenTensorHandle copy = nullptr;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &copy));
  return RAIIAtenTensorHandle(copy);
}

const Weight& weight_at(size_t index) {
  require(index < library.weights.size(), "the library has no weight of that number");
  return library.weights.begin()[index];
}

// One delegate's instance of the library. The runtime owns the weights, and runs one call at a time.
class Model {
 public:
  Model() : weights_(library.weights.size()) {
    int device = 0;
    AOTI_RUNTIME_CUDA_CHECK(cudaGetDevice(&device));
    // This gives the thread the context in which the driver loads the kernels.
    AOTI_RUNTIME_CUDA_CHECK(cudaSetDevice(device));
    for (const auto new_part : library.parts) {
      parts_.emplace_back(new_part());
      parts_.back()->device_idx_ = device;
    }
    for (size_t index = 0; index < library.weights.size(); ++index) {
      weight_numbers_[weight_at(index).name] = index;
    }
  }

  void bind(const char* name, AtenTensorHandle tensor) {
    weights_[weight_numbers_.at(name)] = ConstantHandle(tensor);
  }

  AtenTensorHandle weight(size_t index) const {
    return weights_[index];
  }

  void run(AtenTensorHandle* inputs, AtenTensorHandle* outputs, cudaStream_t stream) {
    auto tensors = steal_from_raw_handles_to_raii_handles(inputs, library.input_count);
    const Schedule& schedule = schedule_for(tensors);
    for (const Step& step : schedule.steps) {
      run_step(step, tensors, stream);
    }
    for (const int result : schedule.results) {
      *outputs++ = share(tensors[result]).release();
    }
  }

 private:
  static const Schedule& schedule_for(std::vector<RAIIAtenTensorHandle>& inputs) {
    const Schedule* schedule = library.schedules.begin();
    while (schedule->input >= 0 && inputs[schedule->input].sizes()[schedule->axis] != 1) {
      ++schedule;
    }
    return *schedule;
  }

  void run_step(const Step& step, std::vector<RAIIAtenTensorHandle>& tensors, cudaStream_t stream) {
    std::vector<ConstantHandle> weights;
    for (const int number : step.weights) {
      require(weight(number) != nullptr, "a weight of the library has not been loaded");
      weights.push_back(weights_[number]);
    }
    std::vector<AtenTensorHandle> inputs;
    for (const int number : step.inputs) {
      inputs.push_back(share(tensors[number]).release());
    }
    // The part then holds the last handle to each of these, and frees it after its last use.
    for (const int number : step.released) {
      tensors[number].reset();
    }
    std::vector<AtenTensorHandle> outputs(step.output_count);
    Part& part = *parts_[step.part];
    part.constants_ = &weights;
    part.run_impl(inputs.data(), outputs.data(), stream);
    for (const AtenTensorHandle output : outputs) {
      tensors.emplace_back(output);
    }
  }

  std::vector<std::unique_ptr<Part>> parts_;
  std::vector<ConstantHandle> weights_;
  std::unordered_map<std::string, size_t> weight_numbers_;
};

Model& model_of(AOTInductorModelContainerHandle handle) {
  return *reinterpret_cast<Model*>(handle);
}

// Turns an exception into a status, since none may cross the C interface.
template <typename Action>
AOTIRuntimeError status_of(Action action) {
  try {
    action();
    return AOTI_RUNTIME_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Error: %s\n", error.what());
    return AOTI_RUNTIME_FAILURE;
  }
}

} // namespace

AOTInductorModelKernelsBase::~AOTInductorModelKernelsBase() {
  for (const CUmodule module : loaded_modules_) {
    cuModuleUnload(module);
  }
}

CUfunction loadKernel(const void* image, const char* name, uint32_t shared_bytes, std::vector<CUmodule>* loaded) {
  CUmodule module = nullptr;
  check(cuModuleLoadData(&module, image));
  loaded->push_back(module);
  CUfunction kernel = nullptr;
  check(cuModuleGetFunction(&kernel, module, name));
  if (shared_bytes > 0) {
    check(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
  }
  return kernel;
}

void launchKernel(
    CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps, uint32_t shared_bytes, void** arguments,
    cudaStream_t stream, bool) {
  constexpr uint32_t kWarpSize = 32;
  check(cuLaunchKernel(kernel, x, y, z, kWarpSize * warps, 1, 1, shared_bytes, stream, arguments, nullptr));
}

} // namespace ptekit

using namespace ptekit;
using Handle = AOTInductorModelContainerHandle;

AOTIRuntimeError AOTInductorModelContainerCreateWithDevice(Handle* handle, size_t, const char*, const char*) {
  return status_of([&] { *handle = reinterpret_cast<Handle>(new Model); });
}

AOTIRuntimeError AOTInductorModelContainerDelete(Handle handle) {
  return status_of([&] { delete &model_of(handle); });
}

AOTIRuntimeError AOTInductorModelContainerGetNumInputs(Handle, size_t* count) {
  return status_of([&] { *count = library.input_count; });
}

AOTIRuntimeError AOTInductorModelContainerGetNumOutputs(Handle, size_t* count) {
  return status_of([&] { *count = library.output_count; });
}

AOTIRuntimeError AOTInductorModelContainerRunSingleThreaded(
    Handle handle, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs, size_t output_count,
    AOTInductorStreamHandle stream, AOTIProxyExecutorHandle) {
  return status_of([&] {
    require(input_count == library.input_count, "the library takes another number of inputs");
    require(output_count == library.output_count, "the library gives another number of outputs");
    model_of(handle).run(inputs, outputs, reinterpret_cast<cudaStream_t>(stream));
  });
}

AOTIRuntimeError AOTInductorModelContainerRun(
    Handle handle, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs, size_t output_count,
    AOTInductorStreamHandle stream, AOTIProxyExecutorHandle executor) {
  return AOTInductorModelContainerRunSingleThreaded(
      handle, inputs, input_count, outputs, output_count, stream, executor);
}

AOTIRuntimeError AOTInductorModelContainerGetNumConstants(Handle, size_t* count) {
  return status_of([&] { *count = library.weights.size(); });
}

AOTIRuntimeError AOTInductorModelContainerGetConstantName(Handle, size_t index, const char** name) {
  return status_of([&] { *name = weight_at(index).name; });
}

AOTIRuntimeError AOTInductorModelContainerGetConstantOriginalFQN(Handle handle, size_t index, const char** name) {
  return AOTInductorModelContainerGetConstantName(handle, index, name);
}

AOTIRuntimeError AOTInductorModelContainerGetConstantDtype(Handle, size_t index, int32_t* dtype) {
  return status_of([&] { *dtype = weight_at(index).dtype; });
}

AOTIRuntimeError AOTInductorModelContainerGetConstantType(Handle, size_t, int32_t* type) {
  // Inductor is given every weight as a buffer.
  return status_of([&] { *type = static_cast<int32_t>(ConstantType::Buffer); });
}

AOTIRuntimeError AOTInductorModelContainerGetConstantDataSize(Handle, size_t index, size_t* bytes) {
  return status_of([&] { *bytes = weight_at(index).bytes; });
}

AOTIRuntimeError AOTInductorModelContainerGetConstantFromFolded(Handle, size_t, bool* is_folded) {
  return status_of([&] { *is_folded = false; });
}

AOTIRuntimeError AOTInductorModelContainerUpdateUserManagedConstantBufferPairs(
    Handle handle, const AOTInductorConstantMapEntry* entries, size_t count, bool use_inactive, bool) {
  return status_of([&] {
    require(!use_inactive, "the library has only one set of weights");
    for (size_t index = 0; index < count; ++index) {
      model_of(handle).bind(entries[index].name, entries[index].handle);
    }
  });
}

// The runtime reads the state's first value through this, when an app serves several sessions.
AOTIRuntimeError AOTInductorModelContainerExtractConstantsMap(
    Handle handle, AOTInductorConstantMapHandle map, bool use_inactive) {
  return status_of([&] {
    require(!use_inactive, "the library has only one set of weights");
    auto& tensors = *reinterpret_cast<std::unordered_map<std::string, AtenTensorHandle>*>(map);
    for (size_t index = 0; index < library.weights.size(); ++index) {
      if (const AtenTensorHandle tensor = model_of(handle).weight(index)) {
        tensors[weight_at(index).name] = tensor;
      }
    }
  });
}

// The runtime looks this up, but calls it only for a payload of the older kind, which ptekit never writes.
AOTIRuntimeError AOTInductorModelUpdateConstantsFromBlob(Handle, const uint8_t*) {
  return status_of([] { require(false, "the library takes its weights by name, and not from one blob"); });
}
