#pragma once

#include <span>
#include <vector>

#include "network.hpp"
#include "picture.hpp"

// How pictures go into the network and come out of it. It predicts detail: the luma that a bicubic
// enlargement lacks. Detail is laid out as the network gives it, with four values for each pixel of
// the small picture.
namespace upscale {

inline constexpr network_shape model_shape{.layers = 6, .channels = 16};

/// How far beyond a pixel of the small picture its detail depends on the luma.
inline constexpr int context_margin = model_shape.layers + 1;

/// Appends the network's input for luma that includes the context margin: how each pixel differs
/// from its surroundings, so that brightness alone has no effect. That uses one pixel of the
/// margin.
void append_input(const picture& luma, std::vector<float>& inputs);

/// Appends the detail that would turn the luma `bicubic` into `original`.
void append_detail(const picture& original, const picture& bicubic, std::vector<float>& details);

/// Adds the detail of `area`, in pixels of the small picture, to an enlargement. Every channel gets
/// the same, which keeps the colours. What lies outside the picture is left out.
void add_detail(std::span<const float> detail, const rectangle& area, picture& enlarged);

/// In pixels of the small picture, without the context margin.
inline constexpr int tile_side = 64;

/// Tiles that cover `area`. Those at the right and bottom may reach beyond it.
std::vector<rectangle> tiles_over(const rectangle& area);

/// The detail of equal squares of luma, each with the context margin around it.
std::vector<float> predict_detail(network& model, std::span<const picture> tiles,
                                  const parallel_for& spread);

/// One tile's part of what `predict_detail` gave for several.
inline std::span<const float> detail_of_tile(std::span<const float> details, std::size_t tile) {
  constexpr std::size_t size = tile_side * tile_side * network_shape::outputs;
  return details.subspan(tile * size, size);
}

/// Predicts and adds the detail of the tiles over `area` of the RGB picture `small`.
void add_predicted_detail(network& model, const picture& small, const rectangle& area,
                          picture& enlarged, const parallel_for& spread);

}  // namespace upscale
