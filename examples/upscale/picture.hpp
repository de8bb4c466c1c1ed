#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace upscale {

struct rectangle {
  int left = 0;
  int top = 0;
  int width = 0;
  int height = 0;

  [[nodiscard]] rectangle grown(int margin) const {
    return {left - margin, top - margin, width + 2 * margin, height + 2 * margin};
  }
};

/// Rows of 8-bit pixels from the top, each pixel of one channel (luma) or three (RGB).
struct picture {
  picture() = default;
  picture(int columns, int rows, int channel_count, std::uint8_t fill = 0)
      : width(columns), height(rows), channels(channel_count), samples(offset(0, rows), fill) {}

  [[nodiscard]] std::size_t offset(int x, int y) const {
    return (static_cast<std::size_t>(y) * width + x) * channels;
  }
  [[nodiscard]] std::uint8_t* at(int x, int y) { return samples.data() + offset(x, y); }
  [[nodiscard]] const std::uint8_t* at(int x, int y) const { return samples.data() + offset(x, y); }
  bool operator==(const picture&) const = default;

  int width = 0;
  int height = 0;
  int channels = 0;
  std::vector<std::uint8_t> samples;
};

/// Where `area` reaches outside `source`, it repeats the nearest pixel.
picture cropped(const picture& source, const rectangle& area);

/// Copies `part`, which must fit, into `whole`.
void paste(const picture& part, int left, int top, picture& whole);

/// Turns and mirrors a picture as an EXIF orientation asks. Values outside 2 to 8 change nothing.
picture oriented(picture source, int orientation);
bool exchanges_sides(int orientation);

/// ITU-R 601 luma of an RGB picture, as Pillow's `convert("L")` rounds it.
picture luma_of(const picture& rgb);

/// The mean squared difference of two pictures of one size.
double mean_squared_error(const picture& first, const picture& second);

}  // namespace upscale
