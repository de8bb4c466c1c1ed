#pragma once

#include <cstdio>

#include "picture.hpp"

namespace upscale {

/// `read_picture` for a file that begins like a JPEG.
picture read_jpeg(std::FILE* file);

}  // namespace upscale
