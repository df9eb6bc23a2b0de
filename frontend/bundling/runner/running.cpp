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

// The runs of a call stop after this time, once there are enough of them to show their spread.
constexpr std::chrono::seconds kTimePerCall(2);
constexpr int kMinRuns = 4;

// Returns a result's value, or throws an error that says what could not be done.
template <typename T>
T value_or_throw(executorch::runtime::Result<T> result, const std::string& what) {
  if (!result.ok()) {
    throw std::runtime_error("cannot " + what + ": " + executorch::runtime::to_string(result.error()));
  }
  return std::move(*result);
}

// Returns a function that a backend's library may define, or null.
template <typename Function>
Function* backend_hook(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// A call whose results stay on a device may return before they are there.
void wait_for_device() {
  static const auto wait = backend_hook<void()>("ptekit_wait_for_device");
  if (wait) {
    wait();
  }
}

// Returns an empty name unless a backend of the program tells one.
std::string device_name() {
  const auto name = backend_hook<const char*()>("ptekit_device_name");
  return name ? name() : "";
}

// Returns a function that a backend's library must define if it can replay calls.
template <typename Function>
Function* replay_hook(const char* name) {
  if (auto* function = backend_hook<Function>(name)) {
    return function;
  }
  throw std::runtime_error(std::string("its backend does not define ") + name);
}

enum class Capture { kOff, kOn };

struct Sample {
  std::string method;
  std::vector<TensorPtr> inputs, outputs;
  // The inputs as the method takes them, and the tensors that they refer to, each on its device.
  std::vector<EValue> arguments;
  std::vector<TensorPtr> placed;
};

std::vector<Sample> read_samples(const Trial& trial) {
  auto loader = value_or_throw(FileDataLoader::from(trial.samples.c_str()), "open " + trial.samples);
  auto file = value_or_throw(FlatTensorDataMap::load(&loader), "read " + trial.samples);
  const auto tensors = [&](size_t call, const std::string& role) {
    std::vector<TensorPtr> found;
    while (true) {
      const auto key = trial.sampled_method + "/" + std::to_string(call) + role + std::to_string(found.size());
      const auto layout = file.get_tensor_layout(key);
      if (!layout.ok()) {
        return found;
      }
      found.push_back(empty({layout->sizes().begin(), layout->sizes().end()}, layout->scalar_type()));
      std::memcpy(found.back()->mutable_data_ptr(), value_or_throw(file.get_data(key), "read " + key).data(), layout->nbytes());
    }
  };
  std::vector<Sample> samples;
  for (size_t call = 0;; ++call) {
    const auto outputs = tensors(call, "/output/");
    if (outputs.empty()) {
      break;
    }
    samples.push_back({trial.method_of(call), tensors(call, "/input/"), outputs});
  }
  if (samples.empty()) {
    throw std::runtime_error(trial.samples + " has no call of " + trial.sampled_method);
  }
  return samples;
}

// A trial's program, loaded with its libraries and its samples.
class Loaded {
 public:
  explicit Loaded(const Trial& trial, Capture capture = Capture::kOff)
      : samples(read_samples(trial)), can_rewind_(trial.can_rewind) {
    for (const auto& library : trial.libraries) {
      if (!dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
        throw std::runtime_error(dlerror());
      }
    }
    device = device_name();
    if (capture == Capture::kOn) {
      replay_hook<void(const char*)>("ptekit_enable_replay")(trial.replay.name.c_str());
    }
    module_ = trial.data.empty() ? std::make_unique<Module>(trial.program)
                                 : std::make_unique<Module>(trial.program, trial.data);
    for (auto& sample : samples) {
      const auto meta = value_or_throw(module_->method_meta(sample.method), "load " + trial.program);
      for (size_t position = 0; position < sample.inputs.size(); ++position) {
        sample.arguments.push_back(argument(meta, position, sample));
      }
    }
  }

  std::vector<EValue> run(const Sample& sample) {
    auto outputs = value_or_throw(module_->execute(sample.method, sample.arguments), "run " + sample.method);
    wait_for_device();
    return outputs;
  }

  // Returns the seconds of one call. If the program cannot rewind, the calls before it are first made again.
  double time(size_t call) {
    for (size_t earlier = 0; !can_rewind_ && earlier < call; ++earlier) {
      run(samples[earlier]);
    }
    const auto start = Clock::now();
    run(samples[call]);
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  std::vector<Sample> samples;
  std::string device;

 private:
  static EValue argument(const executorch::runtime::MethodMeta& meta, size_t position, Sample& sample) {
    const auto& tensor = sample.inputs[position];
    switch (value_or_throw(meta.input_tag(position), "find input " + std::to_string(position))) {
      case Tag::Int: return static_cast<int64_t>(values_of(*tensor).at(0));
      case Tag::Double: return static_cast<double>(values_of(*tensor).at(0));
      case Tag::Bool: return values_of(*tensor).at(0) != 0;
      default: break;
    }
    const auto device = value_or_throw(meta.input_tensor_meta(position), "describe an input").device();
    sample.placed.push_back(device.is_cpu() ? tensor : clone_tensor_ptr_to(tensor, device));
    return *sample.placed.back();
  }

  bool can_rewind_;
  std::unique_ptr<Module> module_;
};

long double scalar_of(const EValue& value) {
  if (value.isDouble()) {
    return value.toDouble();
  }
  return static_cast<double>(value.isBool() ? value.toBool() : value.toInt());
}

double error_of(const EValue& actual, const executorch::aten::Tensor& expected) {
  const bool is_exact = !executorch::runtime::isFloatingType(expected.scalar_type());
  if (!actual.isTensor()) {
    const long double number = scalar_of(actual);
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

// Makes a sample's call, and returns the largest error of its outputs.
double error_of_call(Loaded& program, const Sample& sample) {
  const auto outputs = program.run(sample);
  if (outputs.size() < sample.outputs.size()) {
    throw std::runtime_error("it gives fewer outputs than the samples have");
  }
  // A program returns the inputs that it mutates, ahead of its results.
  auto output = outputs.end() - sample.outputs.size();
  double error = 0;
  for (const auto& expected : sample.outputs) {
    error = std::max(error, error_of(*output++, *expected));
  }
  return error;
}

bool wants_another_run(int runs_made, int runs, Clock::time_point deadline) {
  return runs_made < runs && (runs_made < kMinRuns || Clock::now() < deadline);
}

void require_replaying() {
  if (!replay_hook<bool()>("ptekit_is_replaying")()) {
    throw std::runtime_error("the runtime could not capture it");
  }
}

}  // namespace

Finding compare_with_samples(const Trial& trial) {
  Loaded program(trial);
  Finding finding;
  finding.device = program.device;
  // Only the simulated driver has this function.
  finding.is_simulated = backend_hook<void()>("ptekit_configure") != nullptr;
  for (const auto& sample : program.samples) {
    Call call;
    for (const auto& input : sample.inputs) {
      call.inputs += (call.inputs.empty() ? "" : " ") + type_of(*input);
    }
    call.plain.error = error_of_call(program, sample);
    if (!(call.plain.error <= trial.tolerance) && finding.fault.empty()) {
      finding.fault = "call " + std::to_string(finding.calls.size()) + " differs from its sample";
    }
    finding.calls.push_back(call);
  }
  return finding;
}

Finding compare_replayed(const Trial& trial) {
  Loaded program(trial, Capture::kOn);
  Finding finding;
  finding.calls.resize(program.samples.size());
  int calls_of_method = 0;
  for (int pass = 0; pass < trial.replay.passes; ++pass) {
    for (size_t call = 0; call < program.samples.size(); ++call) {
      const Sample& sample = program.samples[call];
      const double error = error_of_call(program, sample);
      if (sample.method == trial.method && ++calls_of_method > trial.replay.warm_up_calls) {
        require_replaying();
        finding.calls[call].replayed = Measurement{error};
      }
      if (!(error <= trial.tolerance)) {
        finding.fault = "call " + std::to_string(call) + " differs from its sample";
        return finding;
      }
    }
  }
  require_replaying();
  return finding;
}

Finding time_replayed(const Trial& trial, int runs) {
  Loaded program(trial, Capture::kOn);
  Finding finding;
  finding.calls.resize(program.samples.size());
  for (size_t call = 0; call < program.samples.size(); ++call) {
    program.run(program.samples[call]);
    if (program.samples[call].method != trial.method) {
      continue;
    }
    for (int run = 0; run < trial.replay.warm_up_calls; ++run) {
      program.time(call);
    }
    require_replaying();
    auto& seconds = finding.calls[call].replayed.emplace().seconds;
    const auto deadline = Clock::now() + kTimePerCall;
    for (int run = 0; wants_another_run(run, runs, deadline); ++run) {
      seconds.push_back(program.time(call));
    }
  }
  return finding;
}

std::vector<Finding> time_interleaved(const std::vector<Trial>& trials, int runs) {
  std::vector<Loaded> programs(trials.begin(), trials.end());
  std::vector<Finding> findings(trials.size());
  for (size_t call = 0; call < programs[0].samples.size(); ++call) {
    for (size_t number = 0; number < programs.size(); ++number) {
      // The first run loads kernels, and compiles shaders.
      programs[number].run(programs[number].samples[call]);
      findings[number].calls.emplace_back();
    }
    const auto deadline = Clock::now() + kTimePerCall;
    for (int round = 0; wants_another_run(round, runs, deadline); ++round) {
      for (size_t step = 0; step < programs.size(); ++step) {
        // The order alternates, so that a drift in the machine's speed favours no program.
        const size_t number = round % 2 ? programs.size() - 1 - step : step;
        findings[number].calls.back().plain.seconds.push_back(programs[number].time(call));
      }
    }
  }
  return findings;
}

}  // namespace ptekit::check
