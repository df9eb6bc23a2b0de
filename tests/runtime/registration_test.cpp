#include <gtest/gtest.h>

#include "backends/demo/runtime/demo_delegate.h"

TEST(DemoDelegate, RegistersItselfWhenLinked) {
  EXPECT_EQ(executorch::runtime::get_backend_class(ptekit::demo::kDelegateId), &ptekit::demo::delegate());
}
