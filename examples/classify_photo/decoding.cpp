#include "decoding.h"

#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>

#include <fstream>
#include <iterator>
#include <memory>
#include <stdexcept>

namespace {

using Bytes = std::vector<unsigned char>;

constexpr double kMostPixels = 250e6;

// Pixels as the decoders give them, in four bytes each.
struct Rgba {
  Rgba(int height, int width) : height(height), width(width) {
    if (1.0 * height * width > kMostPixels) {
      throw std::runtime_error("the photo has more than 250 megapixels");
    }
    bytes.resize(std::size_t{4} * height * width);
  }

  const unsigned char* pixel(int row, int column) const {
    return &bytes[4 * (std::size_t{1} * row * width + column)];
  }

  int height;
  int width;
  Bytes bytes;
};

Rgba decode_jpeg(const Bytes& file) {
  const std::unique_ptr<void, decltype(&tj3Destroy)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  const auto check = [&](int status) {
    if (status != 0) {
      throw std::runtime_error(std::string("cannot read the photo as a JPEG or a PNG: ") +
                               tj3GetErrorStr(decoder.get()));
    }
  };
  check(tj3DecompressHeader(decoder.get(), file.data(), file.size()));
  Rgba photo(tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT), tj3Get(decoder.get(), TJPARAM_JPEGWIDTH));
  check(tj3Decompress8(decoder.get(), file.data(), file.size(), photo.bytes.data(), 0, TJPF_RGBA));
  return photo;
}

Rgba decode_png(const Bytes& file) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, decltype(&png_image_free)> owner(&png, png_image_free);
  const auto check = [&](int succeeded) {
    if (!succeeded) {
      throw std::runtime_error(std::string("cannot read the PNG: ") + png.message);
    }
  };
  check(png_image_begin_read_from_memory(&png, file.data(), file.size()));
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  Rgba photo(png.height, png.width);
  check(png_image_finish_read(&png, nullptr, photo.bytes.data(), 0, nullptr));
  return photo;
}

// Returns a JPEG's EXIF orientation, from 1 to 8. An upright photo has 1.
int orientation_of(const Bytes& file) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(file.data(), file.size()), exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) {
    return 1;
  }
  return exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
}

Image upright_over_white(const Rgba& photo, int orientation) {
  const bool swaps_axes = orientation >= 5 && orientation <= 8;
  const bool flips_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const int height = swaps_axes ? photo.width : photo.height;
  const int width = swaps_axes ? photo.height : photo.width;
  return Image::generate(3, height, width, [&](int channel, int row, int column) {
    if (swaps_axes) {
      std::swap(row, column);
    }
    const unsigned char* pixel = photo.pixel(flips_rows ? photo.height - 1 - row : row,
                                             flips_columns ? photo.width - 1 - column : column);
    const int alpha = pixel[3];
    return (pixel[channel] * alpha + 255 * (255 - alpha) + 127) / 255;
  });
}

// Computes the luma of ITU-R BT.601 with 16 fractional bits, as Pillow does.
Image grey(const Image& rgb) {
  return Image::generate(1, rgb.height, rgb.width, [&](int, int row, int column) {
    const auto level = [&](int channel) { return static_cast<int>(rgb.at(channel, row, column)); };
    return (19595 * level(0) + 38470 * level(1) + 7471 * level(2) + (1 << 15)) >> 16;
  });
}

}  // namespace

Image decode_photo(const std::string& path, int channels) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    throw std::runtime_error("cannot open " + path);
  }
  const Bytes file(std::istreambuf_iterator<char>(stream), {});
  const bool is_png = png_sig_cmp(file.data(), 0, file.size()) == 0;
  const Image rgb = is_png ? upright_over_white(decode_png(file), 1)
                           : upright_over_white(decode_jpeg(file), orientation_of(file));
  return channels == 1 ? grey(rgb) : rgb;
}
