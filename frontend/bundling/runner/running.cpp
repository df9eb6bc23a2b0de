#include "frontend/bundling/runner/running.h"

#include <dlfcn.h>
#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>
#include <executorch/extension/module/module.h>
#include <executorch/runtime/core/device_allocator.h>

#include <chrono>
#include <cstring>
#include <stdexcept>

#include "frontend/bundling/runner/comparison.h"

namespace ptekit::check {
namespace {

using namespace executorch::extension;
using executorch::runtime::EValue;
using executorch::runtime::Tag;
using Clock = std::chrono::steady_clock;

// A slow call is run less often, but often enough to show its spread.
constexpr std::chrono::seconds kPatience(2);
constexpr int kLeastRuns = 4;

template <typename T>
T need(executorch::runtime::Result<T> result, const std::string& what) {
  if (!result.ok()) {
    throw std::runtime_error("cannot " + what + ": " + executorch::runtime::to_string(result.error()));
  }
  return std::move(*result);
}

template <typename Function>
Function* loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// A call whose results stay on the GPU returns before they are there.
void wait_for_device() {
  static const auto synchronize = loaded<int()>("cudaDeviceSynchronize");
  if (const int status = synchronize ? synchronize() : 0) {
    throw std::runtime_error("the GPU failed with CUDA error " + std::to_string(status));
  }
}

// Empty unless the program is for CUDA.
std::string gpu_name() {
  const auto describe = loaded<int(void*, int)>("cudaGetDeviceProperties");
  // Room for a `cudaDeviceProp`, which starts with the name.
  alignas(16) char properties[8192] = {};
  if (const int status = describe ? describe(properties, 0) : 0) {
    throw std::runtime_error("there is no GPU with a driver for CUDA 13: CUDA error " + std::to_string(status));
  }
  return properties;
}

struct Sample {
  std::vector<TensorPtr> inputs, outputs;
  // The inputs as the method takes them, and the tensors that those refer to.
  std::vector<EValue> arguments;
  std::vector<TensorPtr> placed;
};

std::vector<Sample> read_samples(const Trial& trial) {
  auto loader = need(FileDataLoader::from(trial.samples.c_str()), "open " + trial.samples);
  auto file = need(FlatTensorDataMap::load(&loader), "read " + trial.samples);
  const auto tensors = [&](size_t call, const std::string& role) {
    for (std::vector<TensorPtr> found;;) {
      const auto key = trial.sampled_method + "/" + std::to_string(call) + role + std::to_string(found.size());
      const auto layout = file.get_tensor_layout(key);
      if (!layout.ok()) {
        return found;
      }
      found.push_back(empty({layout->sizes().begin(), layout->sizes().end()}, layout->scalar_type()));
      std::memcpy(found.back()->mutable_data_ptr(), need(file.get_data(key), "read " + key).data(), layout->nbytes());
    }
  };
  std::vector<Sample> samples;
  for (std::vector<TensorPtr> outputs; !(outputs = tensors(samples.size(), "/output/")).empty();) {
    samples.push_back({tensors(samples.size(), "/input/"), outputs});
  }
  if (samples.empty()) {
    throw std::runtime_error(trial.samples + " has no call of " + trial.sampled_method);
  }
  return samples;
}

class Loaded {
 public:
  explicit Loaded(const Trial& trial) : samples(read_samples(trial)), method_(trial.method) {
    for (const auto& library : trial.libraries) {
      if (!dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
        throw std::runtime_error(dlerror());
      }
    }
    device = gpu_name();
    module_ = trial.data.empty() ? std::make_unique<Module>(trial.program)
                                 : std::make_unique<Module>(trial.program, trial.data);
    const auto meta = need(module_->method_meta(method_), "load " + trial.program);
    for (auto& sample : samples) {
      for (size_t position = 0; position < sample.inputs.size(); ++position) {
        sample.arguments.push_back(argument(meta, position, sample));
      }
    }
  }

  std::vector<EValue> run(const Sample& sample) {
    auto outputs = need(module_->execute(method_, sample.arguments), "run " + method_);
    wait_for_device();
    return outputs;
  }

  std::vector<Sample> samples;
  std::string device;

 private:
  static EValue argument(const executorch::runtime::MethodMeta& meta, size_t position, Sample& sample) {
    const auto& tensor = sample.inputs[position];
    switch (need(meta.input_tag(position), "find input " + std::to_string(position))) {
      case Tag::Int: return static_cast<int64_t>(values_of(*tensor).at(0));
      case Tag::Double: return static_cast<double>(values_of(*tensor).at(0));
      case Tag::Bool: return values_of(*tensor).at(0) != 0;
      default: break;
    }
    const auto device = need(meta.input_tensor_meta(position), "describe an input").device();
    sample.placed.push_back(device.is_cpu() ? tensor : clone_tensor_ptr_to(tensor, device));
    return *sample.placed.back();
  }

  std::string method_;
  std::unique_ptr<Module> module_;
};

double error_of(const EValue& actual, const executorch::aten::Tensor& expected) {
  const bool is_exact = !executorch::runtime::isFloatingType(expected.scalar_type());
  if (!actual.isTensor()) {
    const long double number = actual.isDouble() ? actual.toDouble() : actual.isBool() ? actual.toBool() : actual.toInt();
    return expected.numel() == 1 ? error_between({number}, values_of(expected), is_exact) : INFINITY;
  }
  auto tensor = make_tensor_ptr(actual.toTensor());
  if (type_of(*tensor) != type_of(expected)) {
    throw std::runtime_error("it gives " + type_of(*tensor) + ", where the samples have " + type_of(expected));
  }
  if (!tensor->device().is_cpu()) {
    tensor = clone_tensor_ptr_to(tensor, executorch::aten::Device(executorch::aten::DeviceType::CPU));
  }
  return error_between(values_of(*tensor), values_of(expected), is_exact);
}

}  // namespace

Finding compare_with_samples(const Trial& trial) {
  Loaded program(trial);
  Finding finding{{}, "", program.device, loaded<void()>("ptekit_configure") != nullptr};
  for (const auto& sample : program.samples) {
    Call call;
    for (const auto& input : sample.inputs) {
      call.inputs += (call.inputs.empty() ? "" : " ") + type_of(*input);
    }
    const auto outputs = program.run(sample);
    if (outputs.size() < sample.outputs.size()) {
      throw std::runtime_error("it gives fewer outputs than the samples have");
    }
    // A program returns the inputs that it writes to, ahead of its results.
    auto output = outputs.end() - sample.outputs.size();
    for (const auto& expected : sample.outputs) {
      call.error = std::max(call.error, error_of(*output++, *expected));
    }
    if (!(call.error <= trial.tolerance) && finding.fault.empty()) {
      finding.fault = "call " + std::to_string(finding.calls.size()) + " differs from its sample";
    }
    finding.calls.push_back(call);
  }
  return finding;
}

std::vector<Finding> time_in_turns(const std::vector<Trial>& trials, int runs) {
  std::vector<Loaded> programs(trials.begin(), trials.end());
  std::vector<Finding> findings(trials.size());
  for (size_t call = 0; call < programs[0].samples.size(); ++call) {
    for (size_t number = 0; number < programs.size(); ++number) {
      // The first run loads kernels, and compiles shaders.
      programs[number].run(programs[number].samples[call]);
      findings[number].calls.emplace_back();
    }
    const auto deadline = Clock::now() + kPatience;
    for (int turn = 0; turn < runs && (turn < kLeastRuns || Clock::now() < deadline); ++turn) {
      for (size_t step = 0; step < programs.size(); ++step) {
        const size_t number = turn % 2 ? programs.size() - 1 - step : step;
        const auto start = Clock::now();
        programs[number].run(programs[number].samples[call]);
        findings[number].calls.back().seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
      }
    }
  }
  return findings;
}

}  // namespace ptekit::check
