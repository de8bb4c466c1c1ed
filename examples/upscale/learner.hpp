#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "network.hpp"

namespace upscale {

/// Parameters with their Adam optimizer: everything that training needs in order to carry on.
struct learner {
  learner() = default;
  explicit learner(std::vector<float> starting_parameters);

  /// One step down the gradient of `batch`. Returns the loss before it.
  double learn(network& model, const examples& batch, double rate, const parallel_for& spread);
  /// One step down a gradient that has been computed already.
  void descend(std::span<const float> gradient, double rate);

  std::vector<float> parameters;
  std::vector<float> mean_gradient;
  std::vector<float> mean_squared_gradient;
  std::int64_t steps = 0;
};

/// The fraction of the highest learning rate to use at `progress`, from 0 to 1: a short rise, then
/// a fall to nothing.
double rate_schedule(double progress);

}  // namespace upscale
