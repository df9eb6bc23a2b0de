#include "backends/demo/runtime/demo_delegate.h"

namespace {

[[maybe_unused]] const auto registered = executorch::runtime::register_backend(
    {ptekit::demo::kDelegateId, &ptekit::demo::delegate()});

}  // namespace
