#pragma once

#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "tools/cpp/runfiles/runfiles.h"

namespace ptekit::testing {

// Returns the path of a file in the test's `data`, given from the root of the test's repository.
inline std::string runfile(const std::string& path) {
  using bazel::tools::cpp::runfiles::Runfiles;
  static const std::unique_ptr<Runfiles> runfiles(Runfiles::CreateForTest());
  return runfiles->Rlocation(std::getenv("TEST_WORKSPACE") + ("/" + path));
}

// Returns the inputs or the outputs (`role`) of one call, from a file of `ptekit.save_samples`.
// The result is empty if there is no such call.
inline std::vector<executorch::extension::TensorPtr> read_samples(const std::string& path, const std::string& method,
                                                                  int call, const std::string& role) {
  using namespace executorch::extension;
  auto loader = FileDataLoader::from(path.c_str());
  auto file = FlatTensorDataMap::load(&loader.get());
  std::vector<TensorPtr> tensors;
  while (true) {
    const std::string key = method + "/" + std::to_string(call) + "/" + role + "/" + std::to_string(tensors.size());
    const auto layout = file->get_tensor_layout(key);
    if (!layout.ok()) {
      return tensors;
    }
    tensors.push_back(empty({layout->sizes().begin(), layout->sizes().end()}, layout->scalar_type()));
    std::memcpy(tensors.back()->mutable_data_ptr(), file->get_data(key)->data(), layout->nbytes());
  }
}

}  // namespace ptekit::testing
