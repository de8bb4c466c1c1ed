#pragma once

#include "picture.hpp"

namespace upscale {

/// Antialiased bicubic resampling, equal in every sample to Pillow's `resize(size, BICUBIC)`.
picture resized(const picture& source, int width, int height);

inline picture halved(const picture& source) {
  return resized(source, source.width / 2, source.height / 2);
}

inline picture doubled(const picture& source) {
  return resized(source, source.width * 2, source.height * 2);
}

}  // namespace upscale
