// An image is resized along its rows first, and then along its columns. In each pass, a new pixel is a
// weighted sum of old ones. The resizers differ in how they round the weights and the sums.

#include "resizing.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace {

constexpr double kPi = 3.14159265358979323846;
// Pillow's weights have this many fractional bits. PyTorch's have as many of these as fit an int16.
constexpr int kMostWeightBits = 22;

struct Filter {
  double radius;
  double (*weight)(double distance);
};

// The weights of the old pixels from `first` on, which make one new pixel.
struct Taps {
  int first;
  std::vector<double> weights;
};

double sinc(double x) { return x == 0 ? 1 : std::sin(kPi * x) / (kPi * x); }

// This is Keys' cubic convolution.
double cubic(double x, double a) {
  if (x < 1) {
    return ((a + 2) * x - (a + 3)) * x * x + 1;
  }
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

Filter filter_of(const Resampling& resampling) {
  const std::string& name = resampling.interpolation;
  if (name == "bilinear") {
    return {1, [](double x) { return std::max(1 - x, 0.0); }};
  }
  if (name == "bicubic" && resampling.antialias) {
    return {2, [](double x) { return cubic(x, -0.5); }};
  }
  if (name == "bicubic") {
    return {2, [](double x) { return cubic(x, -0.75); }};
  }
  if (name == "lanczos") {
    return {3, [](double x) { return x < 3 ? sinc(x) * sinc(x / 3) : 0; }};
  }
  throw std::runtime_error("this example has no " + name + " interpolation");
}

// The filter widens as the image shrinks. What lies beyond the edge is left out, and the rest adds up to 1.
Taps antialiased_taps(const Filter& filter, double centre, double scale, int size) {
  const double widening = std::max(scale, 1.0);
  const int first = std::max(static_cast<int>(centre - filter.radius * widening + 0.5), 0);
  const int end = std::min(static_cast<int>(centre + filter.radius * widening + 0.5), size);
  Taps taps{first, {}};
  double total = 0;
  for (int index = first; index < end; ++index) {
    taps.weights.push_back(filter.weight(std::abs(index + 0.5 - centre) / widening));
    total += taps.weights.back();
  }
  for (double& weight : taps.weights) {
    weight /= total;
  }
  return taps;
}

// The filter keeps its width, and the pixel at the edge stands in for those beyond it.
Taps plain_taps(const Filter& filter, double centre, int size) {
  const int start = static_cast<int>(std::floor(centre - filter.radius + 0.5));
  const int last = start + static_cast<int>(2 * filter.radius) - 1;
  const auto inside = [&](int index) { return std::clamp(index, 0, size - 1); };
  Taps taps{inside(start), std::vector<double>(inside(last) - inside(start) + 1)};
  for (int index = start; index <= last; ++index) {
    taps.weights[inside(index) - taps.first] += filter.weight(std::abs(index + 0.5 - centre));
  }
  return taps;
}

int weight_bits(const std::vector<Taps>& all_taps, const Resampling& resampling) {
  if (resampling.resizer == "pillow") {
    return kMostWeightBits;
  }
  double largest = 0;
  for (const Taps& taps : all_taps) {
    largest = std::max(largest, *std::max_element(taps.weights.begin(), taps.weights.end()));
  }
  int bits = kMostWeightBits;
  while (std::round(std::ldexp(largest, bits)) > INT16_MAX) {
    --bits;
  }
  return bits;
}

std::vector<Taps> taps_of_each_pixel(int old_size, int new_size, const Resampling& resampling) {
  const Filter filter = filter_of(resampling);
  const double scale = static_cast<double>(old_size) / new_size;
  std::vector<Taps> all_taps;
  for (int index = 0; index < new_size; ++index) {
    const double centre = (index + 0.5) * scale;
    all_taps.push_back(resampling.antialias ? antialiased_taps(filter, centre, scale, old_size)
                                            : plain_taps(filter, centre, old_size));
  }
  if (resampling.resizer != "torch-float") {
    const int bits = weight_bits(all_taps, resampling);
    for (Taps& taps : all_taps) {
      for (double& weight : taps.weights) {
        weight = std::ldexp(std::round(std::ldexp(weight, bits)), -bits);
      }
    }
  }
  return all_taps;
}

// Brings the rows to a new length, and returns them as columns. So a second call resizes the other axis.
Image resize_rows_and_transpose(const Image& image, int length, const Resampling& resampling) {
  const std::vector<Taps> all_taps = taps_of_each_pixel(image.width, length, resampling);
  const bool gives_levels = resampling.resizer != "torch-float";
  return Image::generate(image.channels, length, image.height, [&](int channel, int position, int row) {
    const Taps& taps = all_taps[position];
    // A double holds these sums of fixed-point numbers exactly.
    double sum = 0;
    int column = taps.first;
    for (const double weight : taps.weights) {
      sum += weight * image.at(channel, row, column++);
    }
    return gives_levels ? std::clamp(std::floor(sum + 0.5), 0.0, 255.0) : sum;
  });
}

}  // namespace

Image resize(const Image& image, int height, int width, const Resampling& resampling) {
  return resize_rows_and_transpose(resize_rows_and_transpose(image, width, resampling), height, resampling);
}
