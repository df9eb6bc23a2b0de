// Each step here follows its description in `ptekit manifest --schema`.

#include "manifest.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "resizing.h"

namespace {

using nlohmann::json;
using Classes = std::vector<ScoredClass>;

std::runtime_error unsupported(const json& step) {
  return std::runtime_error("this example does not know the step " + step.dump());
}

int rounded(double value, const std::string& rounding) {
  if (rounding == "half-even") {
    return std::nearbyint(value);
  }
  if (rounding == "half-up") {
    return std::floor(value + 0.5);
  }
  return rounding == "up" ? std::ceil(value) : std::floor(value);
}

Image resize_step(const json& step, const Image& image) {
  const std::string fit = step.at("fit");
  const bool is_plain =
      step.at("multiple") == 1 && step.at("longest").is_null() && step.at("side_range").is_null();
  double height = step.at("height");
  double width = step.at("width");
  const double by_height = height / image.height;
  const double by_width = width / image.width;
  // The order of these operations matters, since a last digit can change what is rounded down.
  if (!is_plain || fit == "nearer" || fit == "keep") {
    throw unsupported(step);
  } else if (fit == "within") {
    height = image.height * std::min(by_height, by_width);
    width = image.width * std::min(by_height, by_width);
  } else if (fit == "cover" && by_height >= by_width) {
    width = height * image.width / image.height;
  } else if (fit == "cover") {
    height = width * image.height / image.width;
  }
  const auto side = [&](double size) { return std::max(rounded(size, step.at("rounding")), 1); };
  return resize(image, side(height), side(width),
                {step.at("interpolation"), step.at("resizer"), step.at("antialias")});
}

// Returns the part of an image that starts at `top` and `left`. Beyond the image, it has the step's fill.
Image window(const json& step, const Image& image, int top, int left, int height, int width) {
  const std::vector<float> fill = step.at("fill");
  return Image::generate(image.channels, height, width, [&](int channel, int row, int column) {
    row += top;
    column += left;
    const bool is_inside = row >= 0 && row < image.height && column >= 0 && column < image.width;
    return is_inside ? image.at(channel, row, column) : fill.at(fill.size() == 1 ? 0 : channel);
  });
}

Image crop_step(const json& step, const Image& image) {
  const int height = step.at("height");
  const int width = step.at("width");
  const auto offset = [&](int spare) {
    return spare < 0 ? spare / 2 : rounded(spare / 2.0, step.at("rounding"));
  };
  return window(step, image, offset(image.height - height), offset(image.width - width), height, width);
}

Image pad_step(const json& step, const Image& image) {
  const int height = step.at("height");
  const int width = step.at("width");
  return window(step, image, 0, 0, std::max(height, image.height), std::max(width, image.width));
}

Image bgr_step(const json&, const Image& image) {
  return Image::generate(image.channels, image.height, image.width, [&](int channel, int row, int column) {
    return image.at(image.channels - 1 - channel, row, column);
  });
}

Image normalize_step(const json& step, const Image& image) {
  const std::vector<float> mean = step.at("mean");
  const std::vector<float> deviation = step.at("std");
  return Image::generate(image.channels, image.height, image.width, [&](int channel, int row, int column) {
    return (image.at(channel, row, column) / 255 - mean.at(channel)) / deviation.at(channel);
  });
}

void softmax_step(const json&, Classes& classes) {
  float largest = -INFINITY;
  for (const ScoredClass& each : classes) {
    largest = std::max(largest, each.score);
  }
  double total = 0;
  for (ScoredClass& each : classes) {
    each.score = std::exp(each.score - largest);
    total += each.score;
  }
  for (ScoredClass& each : classes) {
    each.score /= total;
  }
}

void sigmoid_step(const json&, Classes& classes) {
  for (ScoredClass& each : classes) {
    each.score = 1 / (1 + std::exp(-each.score));
  }
}

void top_k_step(const json& step, Classes& classes) {
  std::stable_sort(classes.begin(), classes.end(),
                   [](const auto& a, const auto& b) { return a.score > b.score; });
  classes.resize(std::min(classes.size(), step.at("k").get<std::size_t>()));
}

const std::map<std::string, Image (*)(const json&, const Image&)> kImageSteps = {
    {"resize", resize_step},
    {"crop", crop_step},
    {"pad", pad_step},
    {"bgr", bgr_step},
    {"normalize", normalize_step}};

const std::map<std::string, void (*)(const json&, Classes&)> kScoreSteps = {
    {"softmax", softmax_step}, {"sigmoid", sigmoid_step}, {"top_k", top_k_step}};

// Returns the table's function for a step, with the step's settings bound to it.
template <typename Table>
auto bound(const Table& table, const json& step) {
  const auto found = table.find(step.at("step"));
  if (found == table.end()) {
    throw unsupported(step);
  }
  return [function = found->second, step](auto& value) { return function(step, value); };
}

}  // namespace

Classifier read_manifest(const std::string& text) {
  const json manifest = json::parse(text);
  if (manifest.at("version") != 1 || manifest.at("task") != "image-classification") {
    throw std::runtime_error("this example needs a manifest of version 1, for image-classification");
  }
  Classifier classifier;
  for (const json& backend : manifest.at("requires").at("backends")) {
    classifier.backends.push_back(backend.at("id"));
  }
  classifier.has_weights_file = manifest.at("files").contains(".ptd");
  for (const json& step : manifest.at("preprocessing")) {
    if (step.at("step") == "decode_photo") {
      classifier.channels = step.at("channels");
    } else if (step.at("step") == "photo_input") {
      classifier.method = step.at("method");
    } else {
      classifier.preprocessing.push_back(bound(kImageSteps, step));
    }
  }
  if (classifier.method.empty()) {
    throw std::runtime_error(
        "the manifest does not say how to prepare a photo: the model has no image processor");
  }
  const json& input = manifest.at("methods").at(classifier.method).at("inputs").at(0);
  classifier.input_dtype = input.at("dtype");
  classifier.input_rank = input.at("shape").size();
  for (const json& step : manifest.at("postprocessing")) {
    // The program has one output, which every step takes.
    if (step.at("step") != "take_output") {
      classifier.postprocessing.push_back(bound(kScoreSteps, step));
    }
  }
  if (!manifest.at("labels").is_null()) {
    manifest.at("labels").get_to(classifier.labels);
  }
  return classifier;
}
