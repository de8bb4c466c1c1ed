#include "picture.hpp"

#include <algorithm>
#include <stdexcept>

namespace upscale {

picture cropped(const picture& source, const rectangle& area) {
  picture result(area.width, area.height, source.channels);
  const bool within_rows = area.left >= 0 && area.left + area.width <= source.width;
  for (int y = 0; y < area.height; ++y) {
    const int row = std::clamp(area.top + y, 0, source.height - 1);
    if (within_rows) {
      std::copy_n(source.at(area.left, row), area.width * source.channels, result.at(0, y));
      continue;
    }
    for (int x = 0; x < area.width; ++x) {
      const int column = std::clamp(area.left + x, 0, source.width - 1);
      std::copy_n(source.at(column, row), source.channels, result.at(x, y));
    }
  }
  return result;
}

void paste(const picture& part, int left, int top, picture& whole) {
  if (part.channels != whole.channels || left < 0 || top < 0 || left + part.width > whole.width ||
      top + part.height > whole.height) {
    throw std::invalid_argument("a part does not fit into its picture");
  }
  for (int y = 0; y < part.height; ++y) {
    std::copy_n(part.at(0, y), part.width * part.channels, whole.at(left, top + y));
  }
}

bool exchanges_sides(int orientation) { return orientation >= 5 && orientation <= 8; }

picture oriented(picture source, int orientation) {
  if (orientation < 2 || orientation > 8) {
    return source;
  }
  const bool exchange = exchanges_sides(orientation);
  const bool from_right =
      orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  picture result(exchange ? source.height : source.width, exchange ? source.width : source.height,
                 source.channels);
  for (int y = 0; y < source.height; ++y) {
    const int row = from_bottom ? source.height - 1 - y : y;
    for (int x = 0; x < source.width; ++x) {
      const int column = from_right ? source.width - 1 - x : x;
      const std::uint8_t* from = source.at(column, row);
      std::uint8_t* to = exchange ? result.at(y, x) : result.at(x, y);
      for (int channel = 0; channel < source.channels; ++channel) {
        to[channel] = from[channel];
      }
    }
  }
  return result;
}

picture luma_of(const picture& rgb) {
  picture result(rgb.width, rgb.height, 1);
  const std::uint8_t* pixel = rgb.samples.data();
  for (auto& luma : result.samples) {
    luma = (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 0x8000) >> 16;
    pixel += 3;
  }
  return result;
}

double mean_squared_error(const picture& first, const picture& second) {
  std::int64_t sum = 0;
  for (std::size_t i = 0; i < first.samples.size(); ++i) {
    const int difference = first.samples[i] - second.samples[i];
    sum += difference * difference;
  }
  return static_cast<double>(sum) / static_cast<double>(first.samples.size());
}

}  // namespace upscale
