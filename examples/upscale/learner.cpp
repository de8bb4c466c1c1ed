#include "learner.hpp"

#include <algorithm>
#include <cmath>

namespace upscale {

learner::learner(std::vector<float> starting_parameters)
    : parameters(std::move(starting_parameters)),
      mean_gradient(parameters.size()),
      mean_squared_gradient(parameters.size()) {}

double learner::learn(network& model, const examples& batch, double rate,
                      const parallel_for& spread) {
  std::vector<float> gradient(parameters.size());
  model.set_parameters(parameters);
  const double loss = model.differentiate(batch, gradient, spread);
  descend(gradient, rate);
  return loss;
}

void learner::descend(std::span<const float> gradient, double rate) {
  constexpr float memory = 0.9F;
  constexpr float squared_memory = 0.99F;
  // Keeps the means of a unit that never fires from fading into denormals, which are slow.
  constexpr float negligible = 1e-12F;
  ++steps;
  const auto stride = static_cast<float>(rate * std::sqrt(1 - std::pow(squared_memory, steps)) /
                                         (1 - std::pow(memory, steps)));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const float slope = gradient[i] + negligible;
    mean_gradient[i] += (1 - memory) * (slope - mean_gradient[i]);
    mean_squared_gradient[i] += (1 - squared_memory) * (slope * slope - mean_squared_gradient[i]);
    parameters[i] -= stride * mean_gradient[i] / (std::sqrt(mean_squared_gradient[i]) + 1e-6F);
  }
}

double rate_schedule(double progress) {
  constexpr double rise = 0.05;
  return std::min(progress / rise, (1 - progress) / (1 - rise));
}

}  // namespace upscale
