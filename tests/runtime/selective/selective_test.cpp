#include <executorch/extension/module/module.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <gtest/gtest.h>

#include <set>

#include "tests/runtime/samples.h"

namespace example {
extern std::string last_kernel;
}

namespace {

template <typename T>
std::vector<T> run(const std::string& name) {
  executorch::extension::Module module(ptekit::testing::runfile("tests/runtime/selective/" + name + ".pte"));
  auto x = executorch::extension::make_tensor_ptr<T>({2, 2}, std::vector<T>{1, 2, 3, 4});
  const auto outputs = module.forward(x);
  if (!outputs.ok()) {
    return {};
  }
  const T* data = outputs->at(0).toTensor().template const_data_ptr<T>();
  return {data, data + 4};
}

TEST(SelectiveBuild, TheSpecialisedKernelServesItsDtype) {
  EXPECT_EQ(run<float>("MulFloat"), (std::vector<float>{1, 4, 9, 16}));
  EXPECT_EQ(example::last_kernel, "mul_float_matrices_out");
}

TEST(SelectiveBuild, TheDefaultKernelServesAnother) {
  EXPECT_EQ(run<double>("MulDouble"), (std::vector<double>{1, 4, 9, 16}));
  EXPECT_EQ(example::last_kernel, "mul_out");
}

TEST(SelectiveBuild, ACustomOperatorGetsItsArguments) {
  EXPECT_EQ(run<float>("Scale"), (std::vector<float>{30.5, 31, 31.5, 32}));
}

TEST(SelectiveBuild, NeitherAnUnusedKernelNorAnUnusedKeyIsRegistered) {
  std::multiset<std::string> registered;
  for (const auto& kernel : executorch::runtime::get_registered_kernels()) {
    const std::string name = kernel.name_;
    if (name.rfind("executorch_prim::", 0) != 0) {
      registered.insert(kernel.kernel_key_.is_fallback() ? name : name + " " + kernel.kernel_key_.data());
    }
  }
  // The first three are built into the runtime's core.
  EXPECT_EQ(registered, (std::multiset<std::string>{"aten::sym_size.int", "aten::sym_numel", "aten::_local_scalar_dense",
                                                    "aten::mul.out", "aten::mul.out v1/6;0,1|6;0,1|6;0,1|6;0,1",
                                                    "example::scale.out v1/6;0,1|6;0,1|6;0,1"}));
}

}  // namespace
