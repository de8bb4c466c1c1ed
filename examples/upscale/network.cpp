#include "network.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace upscale {

void one_by_one(std::size_t count, const std::function<void(std::size_t)>& body) {
  for (std::size_t i = 0; i < count; ++i) {
    body(i);
  }
}

std::vector<float> initial_parameters(const network_shape& shape) {
  std::vector<float> parameters(shape.parameter_count());
  std::mt19937 random;
  for (int layer = 0; layer + 1 < shape.layers; ++layer) {
    const auto fan_in = static_cast<float>(network_shape::taps * shape.inputs_of(layer));
    std::normal_distribution<float> weight(0, std::sqrt(1 / fan_in));
    std::generate(parameters.data() + shape.first_parameter_of(layer),
                  parameters.data() + shape.first_parameter_of(layer + 1),
                  [&] { return weight(random); });
  }
  return parameters;
}

}  // namespace upscale
