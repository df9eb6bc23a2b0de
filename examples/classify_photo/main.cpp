// Classifies a photo with any program for image-classification. All that it knows of the model is in the
// manifest, which it reads from the program itself.
//
//   tools/bazel run //examples/classify_photo -- "$PWD/resnet.pte" "$PWD/cat.jpg"

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>

#include <cstdio>
#include <stdexcept>

#include "decoding.h"
#include "manifest.h"

namespace {

using executorch::aten::ScalarType;
using executorch::extension::Module;
using executorch::extension::TensorPtr;

template <typename T>
T checked(executorch::runtime::Result<T> result, const std::string& failure) {
  if (!result.ok()) {
    throw std::runtime_error(failure + " (" + executorch::runtime::to_string(result.error()) + ")");
  }
  return std::move(*result);
}

// This method needs neither the weights nor a backend.
std::string manifest_in(const std::string& program) {
  Module module(program);
  return std::string(
      checked(module.get("get_manifest"), "cannot read a manifest from " + program).toString());
}

std::vector<std::string> data_files(const std::string& program, const Classifier& classifier) {
  if (!classifier.has_weights_file) {
    return {};
  }
  const std::size_t suffix = program.rfind(".pte");
  return {program.substr(0, suffix == program.size() - 4 ? suffix : std::string::npos) + ".ptd"};
}

TensorPtr input_for(const Classifier& classifier, const std::string& photo) {
  Image image = decode_photo(photo, classifier.channels);
  for (const auto& step : classifier.preprocessing) {
    image = step(image);
  }
  std::vector<executorch::aten::SizesType> shape = {image.channels, image.height, image.width};
  shape.insert(shape.begin(), classifier.input_rank - shape.size(), 1);
  if (classifier.input_dtype == "uint8") {
    return executorch::extension::make_tensor_ptr(
        shape, std::vector<uint8_t>(image.values.begin(), image.values.end()));
  }
  return executorch::extension::make_tensor_ptr(shape, std::move(image.values));
}

std::vector<ScoredClass> classes_from(const Classifier& classifier, const executorch::aten::Tensor& logits) {
  if (logits.scalar_type() != ScalarType::Float) {
    throw std::runtime_error("this example reads only float32 logits");
  }
  std::vector<ScoredClass> classes;
  for (std::size_t index = 0; index < static_cast<std::size_t>(logits.numel()); ++index) {
    const bool has_label = index < classifier.labels.size();
    classes.push_back({has_label ? classifier.labels[index] : std::to_string(index),
                       logits.const_data_ptr<float>()[index]});
  }
  for (const auto& step : classifier.postprocessing) {
    step(classes);
  }
  return classes;
}

void classify(const std::string& program, const std::string& photo) {
  const Classifier classifier = read_manifest(manifest_in(program));
  for (const std::string& backend : classifier.backends) {
    if (!executorch::runtime::get_backend_class(backend.c_str())) {
      throw std::runtime_error(program + " needs " + backend + ", which is not linked");
    }
  }
  Module module(program, data_files(program, classifier));
  const TensorPtr input = input_for(classifier, photo);
  const auto outputs = checked(module.execute(classifier.method, input), "cannot run " + program);
  for (const ScoredClass& each : classes_from(classifier, outputs.at(0).toTensor())) {
    std::printf("%.6f  %s\n", each.score, each.label.c_str());
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::fprintf(stderr, "usage: classify_photo FILE.pte PHOTO\n");
    return 2;
  }
  try {
    classify(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
