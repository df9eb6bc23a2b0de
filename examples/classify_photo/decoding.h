#pragma once

#include <string>

#include "image.h"

// Reads a JPEG or a PNG as the step `decode_photo` says: upright, opaque, and in 3 channels or in 1.
Image decode_photo(const std::string& path, int channels);
