#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace upscale {

/// Unpadded 3x3 convolutions with a ReLU between each two, from one channel to four: the 2x2 pixels
/// that each pixel becomes. There are no biases, so the output grows in proportion to the input's
/// contrast, and a clear sky stays clear.
struct network_shape {
  static constexpr int taps = 9;
  static constexpr int outputs = 4;

  int layers;
  int channels;

  [[nodiscard]] constexpr int inputs_of(int layer) const { return layer == 0 ? 1 : channels; }
  [[nodiscard]] constexpr int outputs_of(int layer) const {
    return layer == layers - 1 ? outputs : channels;
  }
  /// Parameters are flat: by layer, output channel, input channel, row and column.
  [[nodiscard]] constexpr std::size_t first_parameter_of(int layer) const {
    std::size_t count = 0;
    for (int earlier = 0; earlier < layer; ++earlier) {
      count += taps * inputs_of(earlier) * outputs_of(earlier);
    }
    return count;
  }
  [[nodiscard]] constexpr std::size_t parameter_count() const { return first_parameter_of(layers); }
  /// Each layer loses one pixel on every side.
  [[nodiscard]] constexpr int output_side(int input_side) const { return input_side - 2 * layers; }
};

/// A batch of square one-channel inputs, one after another.
struct squares {
  int side;
  std::span<const float> values;

  [[nodiscard]] std::size_t count() const { return values.size() / side / side; }
};

/// Inputs, the outputs wanted of them, and how much each one's error counts.
struct examples {
  squares inputs;
  std::span<const float> targets;
  std::span<const float> importance;
};

/// Calls its second argument for 0 to the first - 1, in any order and on any threads.
using parallel_for = std::function<void(std::size_t, const std::function<void(std::size_t)>&)>;
void one_by_one(std::size_t count, const std::function<void(std::size_t)>& body);

/// The arithmetic of a network on one kind of device. Calls take whole batches, so activations
/// never leave the device. Results do not depend on how `spread` divides the work.
class network {
 public:
  virtual ~network() = default;

  virtual void set_parameters(std::span<const float> parameters) = 0;

  /// The outputs, by input, row, column and channel.
  virtual std::vector<float> forward(const squares& inputs, const parallel_for& spread) = 0;

  /// Returns the loss: the batch's mean of importance times mean squared error. Sets `gradient` to
  /// its derivative by each parameter, so replicas with equal batches can average theirs.
  virtual double differentiate(const examples& batch, std::span<float> gradient,
                               const parallel_for& spread) = 0;
};

/// For implementations. These throw std::invalid_argument where sizes do not fit `shape`.
void check_parameters(const network_shape& shape, std::span<const float> parameters);
void check_inputs(const network_shape& shape, const squares& inputs);
void check_examples(const network_shape& shape, const examples& batch,
                    std::span<const float> gradient);

/// A network on the host's cores. It starts no threads of its own.
std::unique_ptr<network> make_onednn_network(const network_shape& shape);

/// Where training starts: random, but for a last layer of zeros, so that every output is zero.
std::vector<float> initial_parameters(const network_shape& shape);

}  // namespace upscale
