#pragma once

#include <cmath>

#include "any_device.hpp"

namespace frames {

/// A point, a direction or a colour.
struct vector3 {
  float x;
  float y;
  float z;
};

ANY_DEVICE inline vector3 operator+(vector3 a, vector3 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z};
}
ANY_DEVICE inline vector3 operator-(vector3 a, vector3 b) {
  return {a.x - b.x, a.y - b.y, a.z - b.z};
}
ANY_DEVICE inline vector3 operator*(vector3 a, vector3 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z};
}
ANY_DEVICE inline vector3 operator*(float scale, vector3 a) {
  return {scale * a.x, scale * a.y, scale * a.z};
}

ANY_DEVICE inline float dot(vector3 a, vector3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
ANY_DEVICE inline vector3 cross(vector3 a, vector3 b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
ANY_DEVICE inline vector3 unit(vector3 a) { return 1 / sqrtf(dot(a, a) + 1e-20F) * a; }
ANY_DEVICE inline vector3 mix(vector3 from, vector3 to, float part) {
  return from + part * (to - from);
}

}  // namespace frames
