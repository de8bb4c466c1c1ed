#include "scene.hpp"

#include <array>
#include <numbers>

namespace frames {
namespace {

constexpr float full_turn = 2 * std::numbers::pi_v<float>;

vector3 on_circle(float turns, float radius, float height) {
  return {radius * std::sin(full_turn * turns), height, radius * std::cos(full_turn * turns)};
}

/// One of a ring that hops half way round in a loop. Opposite balls are alike, which hides the
/// join.
ball hopping_ball(int place, int places, float phase) {
  constexpr std::array<vector3, 4> colours{
      {{0.80F, 0.05F, 0.04F}, {0.90F, 0.50F, 0.02F}, {0.02F, 0.42F, 0.34F}, {0.04F, 0.14F, 0.70F}}};
  constexpr float radius = 0.42F;
  const float turns = static_cast<float>(place) / places + phase / 2;
  const float hop = std::fmod(6 * turns, 1.0F);
  return {on_circle(turns, 2.5F, radius + 2.4F * hop * (1 - hop)), radius, material::paint,
          colours[place % colours.size()], unit(on_circle(2 * turns, 1, 0.6F))};
}

}  // namespace

scene scene_at(double phase) {
  scene result{.balls = {{{0, 1, 0}, 1, material::glass, {0.95F, 0.99F, 0.98F}},
                         {{-3.3F, 1.25F, -3.4F}, 1.25F, material::metal, {0.98F, 0.62F, 0.22F}},
                         {{3.3F, 1.25F, -3.4F}, 1.25F, material::metal, {0.85F, 0.87F, 0.90F}}}};
  constexpr int still = 3;
  for (int i = still; i < scene::ball_count; ++i) {
    result.balls[i] = hopping_ball(i - still, scene::ball_count - still, phase);
  }
  result.eye = on_circle(0.02 * std::sin(full_turn * phase), 8.5F, 2.3F);
  const vector3 ahead = unit(vector3{0, 0.75F, 0} - result.eye);
  result.forward = 1.05F * ahead;
  result.right = unit(cross(ahead, {0, 1, 0}));
  result.down = cross(ahead, result.right);
  return result;
}

}  // namespace frames
