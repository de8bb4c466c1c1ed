#include "bicubic.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace upscale {
namespace {

// Pillow's fixed point. Matching it, and its rounding after each pass, gives its very samples.
constexpr int fraction_bits = 22;
constexpr std::int32_t one_half = 1 << (fraction_bits - 1);

std::uint8_t to_sample(std::int32_t sum) { return std::clamp(sum >> fraction_bits, 0, 255); }

/// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) {
    return (1.5 * x - 2.5) * x * x + 1;
  }
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

/// The run of source positions that makes one position of the result.
struct window {
  int first;
  std::vector<std::int32_t> weights;
};

std::vector<window> windows(int from, int to) {
  const double scale = static_cast<double>(from) / to;
  const double stretch = std::max(scale, 1.0);  // A wider kernel is what antialiases.
  std::vector<window> result;
  std::vector<double> exact;
  for (int position = 0; position < to; ++position) {
    const double centre = (position + 0.5) * scale;
    const int first = std::max(0, static_cast<int>(std::floor(centre - 2 * stretch + 0.5)));
    const int end = std::min(from, static_cast<int>(std::floor(centre + 2 * stretch + 0.5)));
    exact.clear();
    for (int source = first; source < end; ++source) {
      exact.push_back(cubic((source - centre + 0.5) / stretch));
    }
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    auto& weights = result.emplace_back(window{first, {}}).weights;
    for (const double weight : exact) {
      weights.push_back(std::lround(weight / total * (1 << fraction_bits)));
    }
  }
  return result;
}

template <int Channels>
picture with_width(const picture& source, int width) {
  picture result(width, source.height, Channels);
  const auto columns = windows(source.width, width);
  std::uint8_t* to = result.samples.data();
  for (int y = 0; y < source.height; ++y) {
    for (const auto& [first, weights] : columns) {
      std::array<std::int32_t, Channels> sums{};
      const std::uint8_t* from = source.at(first, y);
      for (const std::int32_t weight : weights) {
        for (auto& sum : sums) {
          sum += weight * *from++;
        }
      }
      for (const std::int32_t sum : sums) {
        *to++ = to_sample(sum + one_half);
      }
    }
  }
  return result;
}

picture with_height(const picture& source, int height) {
  picture result(source.width, height, source.channels);
  std::vector<std::int32_t> sums(source.offset(0, 1));
  std::uint8_t* to = result.samples.data();
  for (const auto& [first, weights] : windows(source.height, height)) {
    std::fill(sums.begin(), sums.end(), one_half);
    const std::uint8_t* from = source.at(0, first);
    for (const std::int32_t weight : weights) {
      for (auto& sum : sums) {
        sum += weight * *from++;
      }
    }
    to = std::transform(sums.begin(), sums.end(), to, to_sample);
  }
  return result;
}

}  // namespace

picture resized(const picture& source, int width, int height) {
  return with_height(
      source.channels == 1 ? with_width<1>(source, width) : with_width<3>(source, width), height);
}

}  // namespace upscale
