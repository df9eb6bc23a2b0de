#pragma once

#include <functional>
#include <string>
#include <vector>

#include "image.h"

struct ScoredClass {
  std::string label;
  float score;
};

// What a manifest says about classifying a photo, with its steps made into functions.
struct Classifier {
  std::vector<std::string> backends;
  bool has_weights_file = false;
  int channels = 3;
  std::vector<std::function<Image(const Image&)>> preprocessing;
  std::string method;
  std::string input_dtype;
  std::size_t input_rank = 4;
  std::vector<std::function<void(std::vector<ScoredClass>&)>> postprocessing;
  // This is empty if the classes have no names.
  std::vector<std::string> labels;
};

// Throws if the manifest is for another task, or has a step that this example does not know.
Classifier read_manifest(const std::string& text);
