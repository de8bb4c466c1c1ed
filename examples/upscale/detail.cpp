#include "detail.hpp"

#include <algorithm>
#include <cmath>

namespace upscale {

void append_input(const picture& luma, std::vector<float>& inputs) {
  for (int y = 1; y + 1 < luma.height; ++y) {
    const std::uint8_t* above = luma.at(0, y - 1);
    const std::uint8_t* row = luma.at(0, y);
    const std::uint8_t* below = luma.at(0, y + 1);
    for (int x = 1; x + 1 < luma.width; ++x) {
      const int around = above[x] + below[x] + row[x - 1] + row[x + 1];
      inputs.push_back(static_cast<float>(4 * row[x] - around) / 4);
    }
  }
}

void append_detail(const picture& original, const picture& bicubic, std::vector<float>& details) {
  for (int y = 0; y < original.height; y += 2) {
    for (int x = 0; x < original.width; x += 2) {
      for (int corner = 0; corner < network_shape::outputs; ++corner) {
        const std::size_t at = original.offset(x + corner % 2, y + corner / 2);
        details.push_back(static_cast<float>(original.samples[at] - bicubic.samples[at]));
      }
    }
  }
}

void add_detail(std::span<const float> detail, const rectangle& area, picture& enlarged) {
  const int width = std::min(2 * area.width, enlarged.width - 2 * area.left);
  const int height = std::min(2 * area.height, enlarged.height - 2 * area.top);
  for (int y = 0; y < height; ++y) {
    std::uint8_t* sample = enlarged.at(2 * area.left, 2 * area.top + y);
    for (int x = 0; x < width; ++x) {
      const int pixel = y / 2 * area.width + x / 2;
      const long change = std::lround(detail[pixel * network_shape::outputs + y % 2 * 2 + x % 2]);
      for (int channel = 0; channel < enlarged.channels; ++channel, ++sample) {
        *sample = std::clamp(*sample + change, 0L, 255L);
      }
    }
  }
}

std::vector<rectangle> tiles_over(const rectangle& area) {
  std::vector<rectangle> tiles;
  for (int y = 0; y < area.height; y += tile_side) {
    for (int x = 0; x < area.width; x += tile_side) {
      tiles.push_back({area.left + x, area.top + y, tile_side, tile_side});
    }
  }
  return tiles;
}

std::vector<float> predict_detail(network& model, std::span<const picture> tiles,
                                  const parallel_for& spread) {
  std::vector<float> inputs;
  for (const picture& tile : tiles) {
    append_input(tile, inputs);
  }
  return model.forward({tiles.front().width - 2, inputs}, spread);
}

void add_predicted_detail(network& model, const picture& small, const rectangle& area,
                          picture& enlarged, const parallel_for& spread) {
  constexpr std::size_t tiles_at_a_time = 8;
  const auto tiles = tiles_over(area);
  for (std::size_t first = 0; first < tiles.size(); first += tiles_at_a_time) {
    std::vector<picture> lumas;
    for (std::size_t i = first; i < std::min(tiles.size(), first + tiles_at_a_time); ++i) {
      lumas.push_back(luma_of(cropped(small, tiles[i].grown(context_margin))));
    }
    const auto details = predict_detail(model, lumas, spread);
    for (std::size_t i = 0; i < lumas.size(); ++i) {
      add_detail(detail_of_tile(details, i), tiles[first + i], enlarged);
    }
  }
}

}  // namespace upscale
