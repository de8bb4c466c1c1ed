#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "network.hpp"
#include "picture.hpp"

namespace upscale {

/// A batch of patches to learn from.
struct patch_batch {
  int side = 0;
  std::vector<float> inputs;
  std::vector<float> targets;
  /// For each patch, the mean squared error of bicubic on the part of the photo that it is from.
  std::vector<float> bicubic_errors;
};

/// The parts of the photos that may be trained on. They are cut out before anything is computed
/// from them, so no held-out pixel reaches a patch, through a filter or as context.
class training_set {
 public:
  /// However many photos there are, it holds about this many pixels, at 2.25 bytes each.
  static constexpr std::int64_t most_pixels = 32'000'000;

  /// `photo_count` is the number of calls of `add` to come.
  explicit training_set(std::size_t photo_count);

  /// `original` is RGB, with even sides.
  void add(const picture& original);
  [[nodiscard]] bool empty() const { return parts_.empty(); }

  /// Patches from random places, turned and mirrored at random. The seed alone decides which.
  [[nodiscard]] patch_batch draw(std::size_t count, std::uint64_t seed) const;

 private:
  /// All luma.
  struct part {
    picture original;
    picture small;
    picture bicubic;
    float bicubic_error;
  };

  std::int64_t pixels_per_part_;
  std::vector<part> parts_;
};

}  // namespace upscale
