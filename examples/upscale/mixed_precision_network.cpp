#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "matrix_device.hpp"

namespace upscale {
namespace {

template <class T>
using device_array = std::shared_ptr<T>;

/// What going forward through a layer leaves for the way back.
struct layer_pass {
  convolution layer;
  device_array<bfloat16> weights;
  device_array<bfloat16> terms;
  device_array<float> sums;
};

class mixed_precision_network final : public network {
 public:
  mixed_precision_network(const network_shape& shape, std::unique_ptr<matrix_device> device)
      : shape_(shape), device_(std::move(device)), parameters_(shape.parameter_count()) {}

  void set_parameters(std::span<const float> parameters) override {
    check_parameters(shape_, parameters);
    std::copy(parameters.begin(), parameters.end(), parameters_.begin());
  }

  std::vector<float> forward(const squares& inputs, const parallel_for& /*spread*/) override {
    check_inputs(shape_, inputs);
    const layer_pass last = go_forward(inputs, false).back();
    const convolution& layer = last.layer;
    std::vector<float> padded(std::size_t{layer.output_rows()} * layer.pixels());
    device_->download(last.sums.get(), padded);
    std::vector<float> outputs(std::size_t{layer.outputs} * layer.pixels());
    for (std::size_t pixel = 0; pixel < layer.pixels(); ++pixel) {
      std::copy_n(&padded[pixel * layer.output_rows()], layer.outputs,
                  &outputs[pixel * layer.outputs]);
    }
    return outputs;
  }

  double differentiate(const examples& batch, std::span<float> gradient,
                       const parallel_for& /*spread*/) override {
    check_examples(shape_, batch, gradient);
    const auto targets = device_->upload(batch.targets);
    const auto importance = device_->upload(batch.importance);
    const std::vector<layer_pass> passes = go_forward(batch.inputs, true);

    const convolution& last = passes.back().layer;
    auto errors = allocate<bfloat16>(last.output_rows() * last.pixels());
    const auto losses = allocate<float>(last.pixels());
    device_->run(measure_errors{last, passes.back().sums.get(), targets.get(), importance.get(),
                                errors.get(), losses.get()});

    const auto slopes = allocate<float>(gradient.size());
    for (std::size_t index = passes.size(); index-- > 0;) {
      find_gradient(passes[index], errors.get(), slopes.get());
      if (index > 0) {
        errors = errors_below(passes[index], errors.get(), passes[index - 1].sums.get());
      }
    }
    device_->download(slopes.get(), gradient);
    std::vector<float> parts(last.pixels());
    device_->download(losses.get(), parts);
    return std::accumulate(parts.begin(), parts.end(), 0.0);
  }

 private:
  template <class T>
  device_array<T> allocate(std::size_t count) {
    return std::static_pointer_cast<T>(device_->allocate(count * sizeof(T)));
  }

  [[nodiscard]] convolution layer_of(int index, const squares& inputs) const {
    const convolution layer{
        .count = static_cast<unsigned>(inputs.count()),
        .side = static_cast<unsigned>(inputs.side - 2 * (index + 1)),
        .inputs = static_cast<unsigned>(shape_.inputs_of(index)),
        .outputs = static_cast<unsigned>(shape_.outputs_of(index)),
        .first_parameter = static_cast<unsigned>(shape_.first_parameter_of(index))};
    // Kernels count in 32 bits, since GPUs divide larger numbers slowly.
    const std::size_t columns =
        std::max(inputs.values.size(), inputs.count() * layer.output_rows());
    if (columns * std::max(layer.term_rows(), layer.output_rows()) >
        std::numeric_limits<int>::max()) {
      throw std::invalid_argument("a batch has too many pixels for the GPU: make it smaller");
    }
    return layer;
  }

  /// Unless it `learns`, only the last layer's pass is kept.
  std::vector<layer_pass> go_forward(const squares& inputs, bool learns) {
    const auto parameters = device_->upload(parameters_);
    device_array<const float> below = device_->upload(inputs.values);
    unsigned below_rows = 1;
    std::vector<layer_pass> passes;
    for (int index = 0; index < shape_.layers; ++index) {
      if (!learns) {
        passes.clear();
      }
      const convolution layer = layer_of(index, inputs);
      const layer_pass& pass = passes.emplace_back(
          layer_pass{.layer = layer,
                     .weights = allocate<bfloat16>(layer.term_rows() * layer.output_rows()),
                     .terms = allocate<bfloat16>(layer.term_rows() * layer.pixels()),
                     .sums = allocate<float>(layer.output_rows() * layer.pixels())});
      device_->run(round_weights{layer, parameters.get(), pass.weights.get()});
      device_->run(unfold{layer, below.get(), below_rows, index > 0, pass.terms.get()});
      device_->multiply({.rows = layer.output_rows(),
                         .columns = layer.pixels(),
                         .depth = layer.term_rows(),
                         .left = pass.weights.get(),
                         .transposes_left = true,
                         .right = pass.terms.get(),
                         .result = pass.sums.get()});
      below = pass.sums;
      below_rows = layer.output_rows();
    }
    return passes;
  }

  /// A product for each input: one over the whole batch would have too few results to fill a GPU.
  void find_gradient(const layer_pass& pass, const bfloat16* errors, float* gradient) {
    const convolution& layer = pass.layer;
    const auto of_each = allocate<float>(layer.term_rows() * layer.output_rows() * layer.count);
    device_->multiply({.rows = layer.term_rows(),
                       .columns = layer.output_rows(),
                       .depth = layer.side * layer.side,
                       .batch = layer.count,
                       .left = pass.terms.get(),
                       .right = errors,
                       .transposes_right = true,
                       .result = of_each.get()});
    device_->run(sum_gradients{layer, of_each.get(), gradient});
  }

  device_array<bfloat16> errors_below(const layer_pass& pass, const bfloat16* errors,
                                      const float* sums_below) {
    const convolution& layer = pass.layer;
    const auto term_errors = allocate<float>(layer.term_rows() * layer.pixels());
    device_->multiply({.rows = layer.term_rows(),
                       .columns = layer.pixels(),
                       .depth = layer.output_rows(),
                       .left = pass.weights.get(),
                       .right = errors,
                       .result = term_errors.get()});
    fold folding{layer, term_errors.get(), sums_below, nullptr};
    auto result = allocate<bfloat16>(folding.size());
    folding.errors_below = result.get();
    device_->run(folding);
    return result;
  }

  network_shape shape_;
  std::unique_ptr<matrix_device> device_;
  std::vector<float> parameters_;
};

}  // namespace

std::unique_ptr<network> make_mixed_precision_network(const network_shape& shape,
                                                      std::unique_ptr<matrix_device> device) {
  return std::make_unique<mixed_precision_network>(shape, std::move(device));
}

}  // namespace upscale
