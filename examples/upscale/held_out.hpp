#pragma once

#include <vector>

#include "picture.hpp"

namespace upscale {

/// The part of an original that is kept for measuring: the middle fifth of its columns, or all of a
/// picture too narrow to share. All its edges are even.
rectangle held_out_area(int width, int height);

/// The parts that may be trained on: what lies left and right of `held_out_area`, beyond a gap.
std::vector<rectangle> training_areas(int width, int height);

}  // namespace upscale
