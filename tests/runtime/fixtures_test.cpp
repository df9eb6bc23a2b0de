// Loads the fixtures in ExecuTorch's runtime, and runs them on a fake device.

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <gtest/gtest.h>

#include <fstream>
#include <iterator>
#include <set>

#include "backends/demo/runtime/demo_delegate.h"
#include "tests/runtime/fake_device.h"
#include "tests/runtime/samples.h"

namespace ptekit::testing {
namespace {

using namespace executorch::runtime;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using Strings = std::vector<std::string>;

std::string fixture(const std::string& file) { return runfile("tests/fixtures/" + file); }

std::string name_of(etensor::Device device) { return device.is_cpu() ? "cpu" : cuda(device.index()); }

// The demo delegate, failing unless each tensor is tagged with, and lies on, its target_device.
class CheckedDelegate final : public BackendInterface {
  struct Handle {
    DelegateHandle* inner;
    std::string device = "cpu";
  };

 public:
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* blob,
                               ArrayRef<CompileSpec> specs) const override {
    auto inner = demo::delegate().init(context, blob, specs);
    if (!inner.ok()) {
      return inner.error();
    }
    auto* handle = new Handle{*inner};
    for (const CompileSpec& spec : specs) {
      if (std::string(spec.key) == "target_device") {
        handle->device.assign(static_cast<const char*>(spec.value.buffer), spec.value.nbytes);
      }
    }
    return handle;
  }

  Error execute(BackendExecutionContext& context, DelegateHandle* opaque, Span<EValue*> args) const override {
    const auto* handle = static_cast<Handle*>(opaque);
    for (EValue* arg : args) {
      const auto& tensor = arg->toTensor();
      EXPECT_EQ(name_of(tensor.device()), handle->device);
      EXPECT_EQ(FakeCuda::instance().device_of(tensor.const_data_ptr()), handle->device);
    }
    return demo::delegate().execute(context, handle->inner, args);
  }

  void destroy(DelegateHandle* opaque) const override {
    demo::delegate().destroy(static_cast<Handle*>(opaque)->inner);
    delete static_cast<Handle*>(opaque);
  }
};

class RuntimeTest : public ::testing::Test {
 protected:
  void SetUp() override {
    static CheckedDelegate delegate;
    static const Error registered = register_backend({demo::kDelegateId, &delegate});
    ASSERT_EQ(registered, Error::Ok);
    device.take_copies();
  }

  void TearDown() override { EXPECT_EQ(device.live_allocations(), 0); }

  FakeCuda& device = FakeCuda::instance();
};

struct Expected {
  std::string name;
  Strings methods;
  std::string io_device;
  std::set<std::string> arenas;
};

class FixtureTest : public RuntimeTest, public ::testing::WithParamInterface<Expected> {
 protected:
  // A copy of a host tensor, in the memory where the method wants it.
  TensorPtr moved_to(const TensorPtr& tensor, etensor::Device target) {
    if (target.is_cpu()) {
      return tensor;
    }
    void* memory = *device.allocate(tensor->nbytes(), target.index());
    std::memcpy(memory, tensor->const_data_ptr(), tensor->nbytes());
    const auto release = [this, target](void* data) { device.deallocate(data, target.index()); };
    return executorch::extension::make_tensor_ptr({tensor->sizes().begin(), tensor->sizes().end()}, memory,
                                                  tensor->scalar_type(), target,
                                                  executorch::aten::TensorShapeDynamism::STATIC, release);
  }

  std::vector<FakeCuda::Copy> reported_copies(const std::string& wanted) {
    std::ifstream lines(fixture(GetParam().name + ".transfers.txt"));
    EXPECT_TRUE(lines.is_open());
    std::vector<FakeCuda::Copy> copies;
    FakeCuda::Copy copy;
    for (std::string method; lines >> method >> copy.source >> copy.destination >> copy.bytes;) {
      if (method == wanted) {
        copies.push_back(copy);
      }
    }
    return copies;
  }
};

TEST_P(FixtureTest, HasItsDeviceAnnotations) {
  Module module(fixture(GetParam().name + ".pte"));
  for (const std::string& method : GetParam().methods) {
    const auto meta = module.method_meta(method);
    ASSERT_EQ(meta.error(), Error::Ok);
    EXPECT_EQ(name_of(meta->input_tensor_meta(0)->device()), GetParam().io_device);
    EXPECT_EQ(name_of(meta->output_tensor_meta(0)->device()), GetParam().io_device);
    std::set<std::string> arenas;
    for (size_t index = 0; index < meta->num_memory_planned_buffers(); ++index) {
      arenas.insert(name_of(*meta->memory_planned_buffer_device(index)));
    }
    EXPECT_EQ(arenas, GetParam().arenas);
  }
}

TEST_P(FixtureTest, GivesEagersOutputsWithTheReportedCopies) {
  const std::string samples = fixture(GetParam().name + ".samples.ptd");
  Module module(fixture(GetParam().name + ".pte"));
  for (const std::string& method : GetParam().methods) {
    ASSERT_EQ(module.load_method(method), Error::Ok);
    for (int call : {0, 1}) {
      auto inputs = read_samples(samples, method, call, "input");
      std::vector<EValue> arguments;
      for (TensorPtr& input : inputs) {
        input = moved_to(input, module.method_meta(method)->input_tensor_meta(arguments.size())->device());
        arguments.emplace_back(input);
      }
      // Loading uploads constants, which is no cost of a call.
      device.take_copies();
      const auto outputs = module.execute(method, arguments);
      ASSERT_EQ(outputs.error(), Error::Ok);

      const auto expected = read_samples(samples, method, call, "output");
      ASSERT_EQ(outputs->size(), expected.size());
      for (size_t index = 0; index < expected.size(); ++index) {
        const auto& output = outputs->at(index).toTensor();
        EXPECT_EQ(device.device_of(output.const_data_ptr()), GetParam().io_device);
        ASSERT_EQ(output.sizes(), expected[index]->sizes());
        for (int i = 0; i < output.numel(); ++i) {
          EXPECT_NEAR(output.const_data_ptr<float>()[i], expected[index]->const_data_ptr<float>()[i], 1e-5);
        }
      }

      const auto made = device.take_copies(), reported = reported_copies(method);
      ASSERT_EQ(made.size(), reported.size());
      for (size_t index = 0; index < made.size(); ++index) {
        EXPECT_EQ(made[index].source, reported[index].source);
        EXPECT_EQ(made[index].destination, reported[index].destination);
        // The report has bytes at the upper bounds, which is where each fixture's first call is.
        EXPECT_TRUE(call == 0 ? made[index].bytes == reported[index].bytes : made[index].bytes <= reported[index].bytes);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Fixtures, FixtureTest,
                         ::testing::Values(Expected{"CpuOnly", {"forward"}, "cpu", {"cpu"}},
                                           Expected{"Mixed", {"forward"}, "cpu", {"cpu", "cuda:0"}},
                                           Expected{"TwoDevices", {"forward"}, "cpu", {"cpu", "cuda:0", "cuda:1"}},
                                           Expected{"DeviceIo", {"forward"}, "cuda:0", {"cuda:0"}},
                                           Expected{"SeveralMethods", {"add", "sin"}, "cpu", {"cpu", "cuda:0"}},
                                           Expected{"DynamicShape", {"forward"}, "cpu", {"cpu", "cuda:0"}}),
                         [](const auto& info) { return info.param.name; });

TEST_F(RuntimeTest, ModuleAddWithDeviceAddsOnTheDevice) {
  Module module(fixture("ModuleAddWithDevice.pte"));
  const auto meta = module.method_meta("forward");
  ASSERT_EQ(meta->num_memory_planned_buffers(), 2);
  EXPECT_EQ(name_of(*meta->memory_planned_buffer_device(1)), "cuda:0");

  auto a = executorch::extension::make_tensor_ptr<float>({2, 2}, std::vector<float>{1, 2, 3, 4});
  auto b = executorch::extension::make_tensor_ptr<float>({2, 2}, std::vector<float>{10, 20, 30, 40});
  const auto outputs = module.forward({a, b});
  ASSERT_EQ(outputs.error(), Error::Ok);
  const float* sum = outputs->at(0).toTensor().const_data_ptr<float>();
  EXPECT_EQ(std::vector<float>(sum, sum + 4), (std::vector<float>{11, 22, 33, 44}));
  EXPECT_EQ(device.take_copies().size(), 3);
}

TEST_F(RuntimeTest, AVulkanProgramHasHostTensorsAndNeedsItsBackend) {
  Module module(fixture("Vulkan.pte"));
  const auto meta = module.method_meta("forward");
  ASSERT_EQ(meta.error(), Error::Ok);
  EXPECT_TRUE(meta->uses_backend("VulkanBackend"));
  EXPECT_EQ(name_of(meta->input_tensor_meta(0)->device()), "cpu");
  EXPECT_EQ(name_of(meta->output_tensor_meta(0)->device()), "cpu");
  EXPECT_EQ(module.load_forward(), Error::NotFound);
}

TEST_F(RuntimeTest, ACudaProgramPlansMemoryOnItsGpuAndHasItsWeightsBesideIt) {
  Module module(fixture("Cuda.pte"));
  const auto meta = module.method_meta("forward");
  ASSERT_EQ(meta.error(), Error::Ok);
  EXPECT_TRUE(meta->uses_backend("CudaBackend"));
  EXPECT_EQ(name_of(meta->input_tensor_meta(0)->device()), "cpu");
  EXPECT_EQ(name_of(meta->output_tensor_meta(0)->device()), "cpu");
  ASSERT_EQ(meta->num_memory_planned_buffers(), 2);
  EXPECT_EQ(name_of(*meta->memory_planned_buffer_device(0)), "cpu");
  EXPECT_EQ(name_of(*meta->memory_planned_buffer_device(1)), "cuda:0");

  auto loader = executorch::extension::FileDataLoader::from(fixture("Cuda.ptd").c_str());
  ASSERT_EQ(loader.error(), Error::Ok);
  const auto weights = executorch::extension::FlatTensorDataMap::load(&*loader);
  ASSERT_EQ(weights.error(), Error::Ok);
  // A weight and a bias for each of two layers.
  ASSERT_EQ(*weights->get_num_keys(), 4);
  EXPECT_EQ(std::string(*weights->get_key(0)).rfind("cuda_fqn_weight:cuda:0.", 0), 0);
}

TEST_F(RuntimeTest, TheFakeDeviceRejectsAPointerOnTheWrongSide) {
  float host = 0;
  void* memory = *device.allocate(sizeof host, 0);
  EXPECT_EQ(device.copy_host_to_device(memory, &host, sizeof host, 0), Error::Ok);
  EXPECT_EQ(device.copy_host_to_device(&host, memory, sizeof host, 0), Error::InvalidArgument);
  EXPECT_EQ(device.copy_device_to_host(&host, memory, sizeof host, 1), Error::InvalidArgument);
  device.deallocate(memory, 0);
}

TEST_F(RuntimeTest, ATruncatedFileFailsToLoad) {
  std::ifstream file(fixture("Mixed.pte"), std::ios::binary);
  const std::vector<char> whole(std::istreambuf_iterator<char>(file), {});
  const auto load = [&](size_t size) {
    const std::vector<char> part(whole.begin(), whole.begin() + size);
    return Module(std::make_unique<executorch::extension::BufferDataLoader>(part.data(), size)).load_forward();
  };
  EXPECT_EQ(load(whole.size()), Error::Ok);
  for (size_t size : {size_t{0}, size_t{7}, size_t{64}, whole.size() / 2, whole.size() - 1}) {
    EXPECT_NE(load(size), Error::Ok) << size << " bytes";
  }
}

}  // namespace
}  // namespace ptekit::testing
