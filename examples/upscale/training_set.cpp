#include "training_set.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "bicubic.hpp"
#include "detail.hpp"
#include "held_out.hpp"

namespace upscale {
namespace {

/// In pixels of the small picture, without the context margin.
constexpr int patch_side = 24;

/// The middle of `area`, in its proportions and with even sides, if it has more than `pixels`.
rectangle at_most(std::int64_t pixels, const rectangle& area) {
  const double scale =
      std::min(1.0, std::sqrt(static_cast<double>(pixels) / area.width / area.height));
  const int width = std::max(2, static_cast<int>(area.width * scale) / 2 * 2);
  const int height = std::max(2, static_cast<int>(area.height * scale) / 2 * 2);
  return {area.left + (area.width - width) / 2, area.top + (area.height - height) / 2, width,
          height};
}

}  // namespace

training_set::training_set(std::size_t photo_count)
    : pixels_per_part_(most_pixels / 2 / std::max<std::int64_t>(1, photo_count)) {}

void training_set::add(const picture& original) {
  for (const rectangle& area : training_areas(original.width, original.height)) {
    picture rgb = cropped(original, at_most(pixels_per_part_, area));
    // A part that is smaller than a patch is extended with its own edges.
    rgb = cropped(
        rgb, {0, 0, std::max(rgb.width, 2 * patch_side), std::max(rgb.height, 2 * patch_side)});
    const picture small = halved(rgb);
    part added{luma_of(rgb), luma_of(small), luma_of(doubled(small))};
    added.bicubic_error = static_cast<float>(mean_squared_error(added.original, added.bicubic));
    parts_.push_back(std::move(added));
  }
}

patch_batch training_set::draw(std::size_t count, std::uint64_t seed) const {
  std::mt19937_64 random(seed);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random); };
  patch_batch batch{.side = patch_side + 2 * model_shape.layers};
  for (std::size_t i = 0; i < count; ++i) {
    const part& from = parts_.at(up_to(static_cast<int>(parts_.size()) - 1));
    const rectangle small{up_to(from.small.width - patch_side),
                          up_to(from.small.height - patch_side), patch_side, patch_side};
    const rectangle large{2 * small.left, 2 * small.top, 2 * patch_side, 2 * patch_side};
    const int orientation = 1 + up_to(7);
    append_input(oriented(cropped(from.small, small.grown(context_margin)), orientation),
                 batch.inputs);
    append_detail(oriented(cropped(from.original, large), orientation),
                  oriented(cropped(from.bicubic, large), orientation), batch.targets);
    batch.bicubic_errors.push_back(from.bicubic_error);
  }
  return batch;
}

}  // namespace upscale
