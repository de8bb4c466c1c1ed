#include "network.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

namespace upscale {
namespace {

void expect(bool holds, const char* otherwise) {
  if (!holds) {
    throw std::invalid_argument(otherwise);
  }
}

}  // namespace

void check_parameters(const network_shape& shape, std::span<const float> parameters) {
  expect(parameters.size() == shape.parameter_count(), "the weights are of another network");
}

void check_inputs(const network_shape& shape, const squares& inputs) {
  expect(shape.output_side(inputs.side) > 0 && inputs.count() > 0 &&
             inputs.count() * inputs.side * inputs.side == inputs.values.size(),
         "a batch must hold whole squares that are wider than the network's margins");
}

void check_examples(const network_shape& shape, const examples& batch,
                    std::span<const float> gradient) {
  check_inputs(shape, batch.inputs);
  const std::size_t count = batch.inputs.count();
  const int side = shape.output_side(batch.inputs.side);
  expect(batch.targets.size() == count * side * side * network_shape::outputs &&
             batch.importance.size() == count && gradient.size() == shape.parameter_count(),
         "a batch's inputs, targets, importance and gradient do not match in size");
}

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
