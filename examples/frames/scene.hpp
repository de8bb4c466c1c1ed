#pragma once

#include "vector3.hpp"

namespace frames {

enum class material { paint, metal, glass };

struct ball {
  vector3 centre;
  float radius;
  material made_of;
  vector3 colour;
  /// Paint has white stripes around this axis.
  vector3 axis;
};

/// Balls on a tiled floor, the plane y = 0, under a low sun. It holds no pointer, so that it can be
/// a kernel's argument.
struct scene {
  static constexpr int ball_count = 11;

  ball balls[ball_count];
  vector3 eye;
  /// From the eye to the middle of the picture, and from there across one width of it.
  vector3 forward;
  vector3 right;
  vector3 down;
};

/// `phase` runs from 0 to 1, where the animation has come back to its beginning.
scene scene_at(double phase);

}  // namespace frames
