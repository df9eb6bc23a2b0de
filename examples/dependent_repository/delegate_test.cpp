#include <executorch/extension/module/module.h>
#include <gtest/gtest.h>

#include "tests/runtime/samples.h"

using namespace ptekit::testing;

TEST(Acme, MatchesEager) {
  const auto samples = runfile("program.samples.ptd");
  const auto input = read_samples(samples, "forward", 0, "input").at(0);
  const auto expected = read_samples(samples, "forward", 0, "output").at(0);

  executorch::extension::Module module(runfile("program.pte"));
  ASSERT_TRUE(module.method_meta("forward")->uses_backend("AcmeBackend"));
  const auto outputs = module.forward(input);
  ASSERT_TRUE(outputs.ok());
  const float* actual = outputs->at(0).toTensor().const_data_ptr<float>();
  for (int i = 0; i < expected->numel(); ++i) {
    EXPECT_NEAR(actual[i], expected->const_data_ptr<float>()[i], 1e-6);
  }
}
