#pragma once

#include <cstddef>
#include <vector>

// Pixels by channel, then row, then column. They are levels from 0 to 255 until they are normalized.
struct Image {
  Image(int channels, int height, int width)
      : channels(channels),
        height(height),
        width(width),
        values(std::size_t{1} * channels * height * width) {}

  float& at(int channel, int row, int column) { return values[index(channel, row, column)]; }
  float at(int channel, int row, int column) const { return values[index(channel, row, column)]; }

  // Returns an image in which each value is `value_at(channel, row, column)`.
  template <typename Function>
  static Image generate(int channels, int height, int width, Function value_at) {
    Image image(channels, height, width);
    for (int channel = 0; channel < channels; ++channel) {
      for (int row = 0; row < height; ++row) {
        for (int column = 0; column < width; ++column) {
          image.at(channel, row, column) = value_at(channel, row, column);
        }
      }
    }
    return image;
  }

  int channels;
  int height;
  int width;
  std::vector<float> values;

 private:
  std::size_t index(int channel, int row, int column) const {
    return (std::size_t{1} * channel * height + row) * width + column;
  }
};
