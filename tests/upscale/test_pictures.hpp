#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "bicubic.hpp"
#include "picture.hpp"

namespace upscale {

inline std::vector<float> noise(std::size_t count, unsigned seed, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> value(0, deviation);
  std::vector<float> result(count);
  std::generate(result.begin(), result.end(), [&] { return value(random); });
  return result;
}

/// Overlapping discs: sharp edges in every direction, which bicubic blurs and a network can learn.
inline picture discs(int width, int height, unsigned seed = 1) {
  std::mt19937 random(seed);
  picture fine(2 * width, 2 * height, 3, 128);
  for (int disc = 0; disc < width * height / 100; ++disc) {
    const int centre_x = random() % fine.width;
    const int centre_y = random() % fine.height;
    const int radius = 8 + random() % 20;
    const auto colour = random();
    for (int y = std::max(0, centre_y - radius); y < std::min(fine.height, centre_y + radius);
         ++y) {
      for (int x = std::max(0, centre_x - radius); x < std::min(fine.width, centre_x + radius);
           ++x) {
        if (std::hypot(x - centre_x, y - centre_y) < radius) {
          for (int channel = 0; channel < 3; ++channel) {
            fine.at(x, y)[channel] = colour >> (8 * channel);
          }
        }
      }
    }
  }
  return halved(fine);
}

}  // namespace upscale
