#include "held_out.hpp"

namespace upscale {
namespace {

constexpr int narrowest_to_share = 24;

/// Reducing a large photo to its original blends pixels up to two apart from either side.
constexpr int gap = 4;

}  // namespace

rectangle held_out_area(int width, int height) {
  const int beside = width < narrowest_to_share ? 0 : width / 5 * 2;
  return {beside, 0, width - 2 * beside, height};
}

std::vector<rectangle> training_areas(int width, int height) {
  const int usable = held_out_area(width, height).left - gap;
  if (usable <= 0) {
    return {};
  }
  return {{0, 0, usable, height}, {width - usable, 0, usable, height}};
}

}  // namespace upscale
