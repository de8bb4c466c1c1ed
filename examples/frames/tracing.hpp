#pragma once

#include <cstdint>

#include "picture.hpp"
#include "scene.hpp"

// A path tracer. The same code runs on a GPU, with a thread for each pixel, and on the host.
namespace frames {

/// Part of one frame.
struct view {
  scene world;
  /// Of the whole frame.
  int width;
  int height;
  /// It may reach beyond the frame.
  upscale::rectangle area;
  /// Paths through each pixel.
  int samples;
  /// This and the pixel's place alone decide its noise.
  std::uint32_t seed;
};

/// The random numbers of one path. At each of its decisions, the paths of a pixel share out the
/// points of an evenly spread sequence, which gives far less noise than independent draws.
class sampler {
 public:
  struct pair {
    float u;
    float v;
  };

  ANY_DEVICE sampler(std::uint32_t seed, int x, int y, int path)
      : state_(scrambled(scrambled(scrambled(seed) + x) + y)), path_(path) {}

  /// From 0 to 1: multiples of the golden ratio, in 32-bit fixed point and shifted at random.
  ANY_DEVICE float number() {
    const std::uint32_t point = shuffled_path();
    return fraction(draw() + point * 2654435769U);
  }

  /// In the unit square: the same with Roberts' R2 sequence.
  ANY_DEVICE pair place() {
    const std::uint32_t point = shuffled_path();
    return {fraction(draw() + point * 3242174889U), fraction(draw() + point * 2447445414U)};
  }

  /// On the unit sphere.
  ANY_DEVICE vector3 direction() {
    const pair drawn = place();
    const float height = 2 * drawn.u - 1;
    const float radius = sqrtf(1 - height * height);
    const float angle = 6.2831853F * drawn.v;
    return {radius * cosf(angle), height, radius * sinf(angle)};
  }

 private:
  /// The same for all paths of the pixel.
  ANY_DEVICE std::uint32_t draw() { return state_ = scrambled(state_ + 1); }
  ANY_DEVICE std::uint32_t shuffled_path() { return path_ ^ (draw() & 0xFFU); }

  ANY_DEVICE static std::uint32_t scrambled(std::uint32_t bits) {
    bits = (bits ^ bits >> 16U) * 0x85EBCA6BU;
    bits = (bits ^ bits >> 13U) * 0xC2B2AE35U;
    return bits ^ bits >> 16U;
  }
  ANY_DEVICE static float fraction(std::uint32_t bits) {
    return static_cast<float>(bits >> 8U) * 0x1p-24F;
  }

  std::uint32_t state_;
  std::uint32_t path_;
};

struct ray {
  vector3 origin;
  vector3 direction;
};

/// Where a ray ends: at one of the scene's balls, by its index, or else at the floor or the sky.
struct hit {
  static constexpr int floor = -1;
  static constexpr int sky = -2;

  int what;
  float distance;
};

ANY_DEVICE inline hit first_hit(const scene& world, const ray& path) {
  // Keeps a ray from meeting the surface that it has just left.
  constexpr float nearest = 2e-3F;
  hit found{hit::sky, 1e4F};
  if (path.direction.y * found.distance < -path.origin.y) {
    found = {hit::floor, -path.origin.y / path.direction.y};
  }
  for (int i = 0; i < scene::ball_count; ++i) {
    const vector3 to_centre = world.balls[i].centre - path.origin;
    const float along = dot(to_centre, path.direction);
    const vector3 miss = to_centre - along * path.direction;
    const float squared_chord = world.balls[i].radius * world.balls[i].radius - dot(miss, miss);
    if (squared_chord > 0) {
      const float half_chord = sqrtf(squared_chord);
      const float distance = along - half_chord > nearest ? along - half_chord : along + half_chord;
      if (distance > nearest && distance < found.distance) {
        found = {i, distance};
      }
    }
  }
  return found;
}

struct surface {
  /// Outwards.
  vector3 normal;
  material made_of;
  vector3 colour;
};

ANY_DEVICE inline surface surface_at(const scene& world, int what, vector3 point) {
  if (what == hit::floor) {
    const auto row = static_cast<int>(floorf(0.6F * (point.x + point.z)));
    const auto column = static_cast<int>(floorf(0.6F * (point.x - point.z)));
    return {{0, 1, 0},
            material::paint,
            (row + column) % 2 == 0 ? vector3{0.72F, 0.68F, 0.62F} : vector3{0.03F, 0.04F, 0.07F}};
  }
  const ball& met = world.balls[what];
  const vector3 normal = unit(point - met.centre);
  const float latitude = fabsf(dot(normal, met.axis));
  const bool in_stripe = met.made_of == material::paint && latitude > 0.3F && latitude < 0.55F;
  return {normal, met.made_of, in_stripe ? vector3{0.85F, 0.85F, 0.82F} : met.colour};
}

ANY_DEVICE inline vector3 towards_sun() { return {-0.77F, 0.55F, 0.3234F}; }
ANY_DEVICE inline vector3 sunlight() { return {2.4F, 1.9F, 1.3F}; }

/// Without the sun, which paint samples directly.
ANY_DEVICE inline vector3 sky_light(vector3 direction) {
  const float height = direction.y > 0 ? direction.y : 0;
  return mix({1.25F, 0.70F, 0.38F}, {0.05F, 0.15F, 0.42F}, height / (height + 0.06F));
}

/// The part of the light that a clear coat reflects, by Schlick's approximation.
ANY_DEVICE inline float reflectance(float cosine) {
  const float grazing = 1 - cosine;
  return 0.04F + 0.96F * grazing * grazing * grazing * grazing * grazing;
}

ANY_DEVICE inline vector3 reflected(vector3 direction, vector3 normal) {
  return direction - 2 * dot(direction, normal) * normal;
}

/// The way on from the surface of glass, where `luck` chooses between reflection and refraction.
ANY_DEVICE inline vector3 through_glass(vector3 direction, vector3 outwards, float luck) {
  const bool enters = dot(direction, outwards) < 0;
  const vector3 normal = (enters ? 1.0F : -1.0F) * outwards;
  const float ratio = enters ? 1 / 1.5F : 1.5F;
  const float before = -dot(direction, normal);
  const float squared_after = 1 - ratio * ratio * (1 - before * before);
  if (squared_after <= 0) {
    return reflected(direction, normal);
  }
  const float after = sqrtf(squared_after);
  if (luck < reflectance(enters ? before : after)) {
    return reflected(direction, normal);
  }
  return unit(ratio * direction + (ratio * before - after) * normal);
}

/// How much of the sun falls on a point. Glass dims it, and does not focus it.
ANY_DEVICE inline float sunshine(const scene& world, vector3 point, vector3 normal,
                                 sampler& random) {
  const vector3 direction = unit(towards_sun() + 0.05F * random.direction());
  const float cosine = dot(direction, normal);
  if (cosine <= 0) {
    return 0;
  }
  const int what = first_hit(world, {point, direction}).what;
  if (what == hit::sky) {
    return cosine;
  }
  return what >= 0 && world.balls[what].made_of == material::glass ? 0.45F * cosine : 0;
}

/// The light that comes back along one random path.
ANY_DEVICE inline vector3 light_along(const scene& world, ray path, sampler& random) {
  constexpr int most_bounces = 6;
  vector3 light{0, 0, 0};
  vector3 filter{1, 1, 1};
  bool has_sampled_sun = false;
  for (int bounce = 0; bounce < most_bounces; ++bounce) {
    const hit met = first_hit(world, path);
    if (met.what == hit::sky) {
      const bool sees_sun = !has_sampled_sun && dot(path.direction, towards_sun()) > 0.995F;
      return light + filter * (sees_sun ? 30 * sunlight() : sky_light(path.direction));
    }
    // Haze hides the far floor.
    const float haze = met.distance * met.distance / (met.distance * met.distance + 2500);
    light = light + haze * filter * sky_light(path.direction);
    filter = (1 - haze) * filter;

    path.origin = path.origin + met.distance * path.direction;
    const surface at = surface_at(world, met.what, path.origin);
    const float luck = random.number();
    if (at.made_of == material::glass) {
      filter = filter * at.colour;
      path.direction = through_glass(path.direction, at.normal, luck);
    } else if (at.made_of == material::metal) {
      filter = filter * at.colour;
      path.direction = reflected(path.direction, at.normal);
    } else {
      // Paint lies under a clear coat. Following the faint reflection more often than its
      // brightness deserves, and weighting it less, makes it smooth.
      const float shine = reflectance(-dot(path.direction, at.normal));
      const float chance = 0.25F + 0.5F * shine;
      const vector3 painted = (1 - shine) * filter * at.colour;
      light = light + sunshine(world, path.origin, at.normal, random) * painted * sunlight();
      const bool scatters = luck >= chance;
      const vector3 scattered = unit(at.normal + random.direction());
      path.direction = scatters ? scattered : reflected(path.direction, at.normal);
      filter = scatters ? 1 / (1 - chance) * painted : shine / chance * filter;
      has_sampled_sun = has_sampled_sun || scatters;
    }
  }
  return light;
}

/// Rolls bright light off towards white, and applies a gamma of 2.
ANY_DEVICE inline std::uint8_t to_sample(float light) {
  return static_cast<std::uint8_t>(lroundf(255 * sqrtf(1 - expf(-1.3F * light))));
}

/// Fills in one pixel of `rgb`, which holds the view's area row by row.
ANY_DEVICE inline void trace_pixel(const view& seen, int pixel, std::uint8_t* rgb) {
  // One path that finds the sun must not whiten the whole pixel.
  constexpr float brightest = 4;
  const scene& world = seen.world;
  const int x = seen.area.left + pixel % seen.area.width;
  const int y = seen.area.top + pixel / seen.area.width;
  vector3 sum{0, 0, 0};
  for (int path = 0; path < seen.samples; ++path) {
    sampler random(seen.seed, x, y, path);
    const sampler::pair within = random.place();
    const vector3 direction =
        unit(world.forward + (x + within.u - 0.5F * seen.width) / seen.width * world.right +
             (y + within.v - 0.5F * seen.height) / seen.width * world.down);
    const vector3 light = light_along(world, {world.eye, direction}, random);
    sum = sum + (light.x > brightest ? brightest / light.x : 1) * light;
  }
  rgb[3 * pixel] = to_sample(sum.x / seen.samples);
  rgb[3 * pixel + 1] = to_sample(sum.y / seen.samples);
  rgb[3 * pixel + 2] = to_sample(sum.z / seen.samples);
}

/// On the host.
void trace_row(const view& seen, int row, std::uint8_t* rgb);

}  // namespace frames
