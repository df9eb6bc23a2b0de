#pragma once

#include <string>

#include "image.h"

// The settings of the step `resize` that say how pixels are computed.
struct Resampling {
  std::string interpolation;
  std::string resizer;
  bool antialias;
};

// Resizes with the arithmetic of Pillow or of PyTorch. A platform's own resize gives other scores.
Image resize(const Image& image, int height, int width, const Resampling& resampling);
