// What a model's generated source is written against. `interface.cpp` runs the `ptekit::library` that it defines.
//
// A library holds one function from AOTInductor for each distinct part of the model, such as one layer.
// A schedule calls the parts in order, each with its own weights.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/device_utils.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils_cuda.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

namespace ptekit {

using namespace torch::aot_inductor;

// The names from here to `Part` are those that AOTInductor's code uses.

struct AOTInductorModelKernelsBase {
  virtual ~AOTInductorModelKernelsBase();
  std::vector<CUmodule> loaded_modules_;
};

CUfunction loadKernel(const void* image, const char* name, uint32_t shared_bytes, std::vector<CUmodule>* loaded);

// A kernel may always start after the one before has ended, so `may_start_early` is ignored.
void launchKernel(
    CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps, uint32_t shared_bytes, void** arguments,
    cudaStream_t stream, bool may_start_early);

// The file's own checks have passed before the delegate is called.
constexpr bool _check_aoti_runtime_check_inputs_env() {
  return false;
}

struct Part {
  virtual ~Part() = default;
  // It takes over the inputs' handles, and the caller takes over those of the outputs.
  virtual void run_impl(AtenTensorHandle* input_handles, AtenTensorHandle* output_handles, cudaStream_t stream) = 0;

  std::vector<ConstantHandle>* constants_ = nullptr;
  std::unique_ptr<AOTInductorModelKernelsBase> kernels_;
  int32_t device_idx_ = 0;
  std::optional<std::string> cubin_dir_;
};

template <typename Code, typename Kernels>
Part* new_part() {
  Part* part = new Code;
  part->kernels_.reset(new Kernels);
  return part;
}

using Numbers = std::initializer_list<int>;

// One call of a part. Tensors are numbered in the order in which they appear: the library's inputs come first,
// and then each step's outputs.
struct Step {
  int part;
  Numbers weights;
  Numbers inputs;
  int output_count;
  // No later step reads these tensors.
  Numbers released;
};

struct Schedule {
  // It serves the calls in which this axis of this input has a size of 1, or any call if `input` is -1.
  int input;
  int axis;
  std::initializer_list<Step> steps;
  Numbers results;
};

struct Weight {
  const char* name;
  int32_t dtype;
  size_t bytes;
};

struct Library {
  size_t input_count;
  size_t output_count;
  std::initializer_list<Weight> weights;
  std::initializer_list<Part* (*)()> parts;
  // A call takes the first that serves it.
  std::initializer_list<Schedule> schedules;
};

extern const Library library;

} // namespace ptekit
