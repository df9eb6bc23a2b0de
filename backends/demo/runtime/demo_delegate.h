#pragma once

#include <executorch/runtime/backend/interface.h>

namespace ptekit::demo {

// The name of the BackendDetails class, which is what a program asks for.
inline constexpr char kDelegateId[] = "BackendWithCompilerDemo";

// Runs the blobs of backends/demo/blob.py. It computes on the CPU, so with a
// target_device it needs a device allocator whose memory the host can address.
executorch::runtime::BackendInterface& delegate();

}  // namespace ptekit::demo
