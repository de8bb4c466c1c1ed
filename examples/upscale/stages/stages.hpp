#pragma once

#include <filesystem>
#include <spillway/plugin.hpp>
#include <string>
#include <string_view>

#include "network.hpp"
#include "picture.hpp"

// What the stages of the plug-in share.
namespace upscale {

using spillway::context;
using spillway::generator;
using spillway::json;
using spillway::next_step;
using spillway::options;
using spillway::stage_traits;
using spillway::task;
using spillway::tensor;

void add_photos(spillway::registry& stages);
void add_training(spillway::registry& stages);
void add_serving(spillway::registry& stages);
void add_quality(spillway::registry& stages);

/// The kinds of device that the network has been built for, the better first.
std::vector<std::string> network_devices();
/// The network on the stage's own device. Use it only in that stage's calls.
std::unique_ptr<network> make_network(context& ctx);

/// Where `photos` leaves a photo for the stages that follow its catalogue. Reading it again from
/// there keeps memory bounded, however many photos there are.
inline std::filesystem::path original_path(const context& ctx, const std::string& name) {
  return ctx.output_path(std::filesystem::path("originals") / (name + ".png"));
}

inline parallel_for spread_by(context& ctx) {
  return [&ctx](std::size_t count, const auto& body) { ctx.parallel_for(count, body); };
}

inline std::vector<float> floats_of(const tensor& source) {
  const auto values = source.values<float>();
  return {values.begin(), values.end()};
}

template <class T>
T at_least(T least, const options& with, std::string_view key, T fallback) {
  const T value = with.get(key, fallback);
  if (!(value >= least)) {
    with.refuse(key, "must be at least " + json(least).dump());
  }
  return value;
}

}  // namespace upscale
