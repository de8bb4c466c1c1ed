#include <algorithm>
#include <dnnl.hpp>
#include <numeric>

#include "network.hpp"

// From <omp.h>, which clang-tidy finds only with LLVM's own OpenMP installed.
extern "C" void omp_set_num_threads(int count);

namespace upscale {
namespace {

using dnnl::memory;
using layout = memory::format_tag;

/// oneDNN would start an OpenMP team, but only the runtime's lanes may compute. The setting belongs
/// to the calling thread, and a stage's steps move between threads.
void stay_on_this_thread() { omp_set_num_threads(1); }

memory::desc floats(const memory::dims& sizes, layout order) {
  return {sizes, memory::data_type::f32, order};
}

std::span<float> values_of(const memory& buffer) {
  return {static_cast<float*>(buffer.get_data_handle()),
          buffer.get_desc().get_size() / sizeof(float)};
}

/// With scratch memory of their own, several threads can run one primitive at once.
dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

/// One convolution, compiled for a single input of a fixed side.
struct layer {
  layer(const network_shape& shape, int index, int side, bool learns, const dnnl::engine& engine)
      : first_parameter(shape.first_parameter_of(index)),
        input(floats({1, shape.inputs_of(index), side, side}, layout::nhwc)),
        output(floats({1, shape.outputs_of(index), side - 2, side - 2}, layout::nhwc)),
        flat(floats({shape.outputs_of(index), shape.inputs_of(index), 3, 3}, layout::oihw)) {
    const auto direct = dnnl::algorithm::convolution_direct;
    const auto fastest = floats(flat.dims(), layout::any);
    const memory::dims stride{1, 1};
    const memory::dims padding{0, 0};

    auto activation = own_scratch();
    if (index + 1 < shape.layers) {
      dnnl::post_ops relu;
      relu.append_eltwise(1, dnnl::algorithm::eltwise_relu, 0, 0);
      activation.set_post_ops(relu);
    }
    const dnnl::convolution_forward::primitive_desc forward_plan(
        {dnnl::prop_kind::forward_training, direct, input, fastest, output, stride, padding,
         padding},
        activation, engine);
    forward = compile(forward_plan);
    weights = memory(forward_plan.weights_desc(), engine);
    if (!learns) {
      return;
    }

    const dnnl::convolution_backward_weights::primitive_desc weights_plan(
        {direct, input, fastest, output, stride, padding, padding}, own_scratch(), engine,
        forward_plan);
    to_weights = compile(weights_plan);
    gradient = weights_plan.diff_weights_desc();
    if (index > 0) {
      const dnnl::convolution_backward_data::primitive_desc input_plan(
          {direct, input, fastest, output, stride, padding, padding}, own_scratch(), engine,
          forward_plan);
      to_input = compile(input_plan);
      backward_weights = memory(input_plan.weights_desc(), engine);
    }
  }

  dnnl::primitive compile(const dnnl::primitive_desc& plan) {
    scratch_bytes = std::max(scratch_bytes, plan.scratchpad_desc().get_size());
    return {plan};
  }

  std::size_t first_parameter;
  std::size_t scratch_bytes = 1;
  memory::desc input, output, flat, gradient;
  dnnl::primitive forward, to_weights, to_input;
  /// The parameters, in the layouts that `forward` and `to_input` want.
  memory weights, backward_weights;
};

/// The memory for one input of a batch. Each has its own, so threads share nothing that they write.
class workspace {
 public:
  workspace(const std::vector<layer>& layers, const dnnl::engine& engine) : stream_(engine) {
    std::size_t scratch_bytes = 0;
    activations_.emplace_back(layers.front().input, engine);
    for (const layer& each : layers) {
      scratch_bytes = std::max(scratch_bytes, each.scratch_bytes);
      activations_.emplace_back(each.output, engine);
      if (each.to_weights) {
        errors_.emplace_back(each.output, engine);
        gradients_.emplace_back(each.gradient, engine);
      }
    }
    const memory::dims scratch_size{static_cast<memory::dim>(scratch_bytes)};
    scratch_ = memory({scratch_size, memory::data_type::u8, layout::x}, engine);
  }

  std::span<const float> forward(const std::vector<layer>& layers, const squares& inputs,
                                 std::size_t which) {
    stay_on_this_thread();
    const auto input = values_of(activations_.front());
    std::copy_n(&inputs.values[which * input.size()], input.size(), input.begin());
    for (std::size_t i = 0; i < layers.size(); ++i) {
      run(layers[i].forward, {{DNNL_ARG_SRC, activations_[i]},
                              {DNNL_ARG_WEIGHTS, layers[i].weights},
                              {DNNL_ARG_DST, activations_[i + 1]}});
    }
    return values_of(activations_.back());
  }

  /// The loss's derivative by each output, which the caller fills in before `backward`.
  std::span<float> output_error() { return values_of(errors_.back()); }

  void backward(const std::vector<layer>& layers) {
    for (std::size_t i = layers.size(); i-- > 0;) {
      run(layers[i].to_weights, {{DNNL_ARG_SRC, activations_[i]},
                                 {DNNL_ARG_DIFF_DST, errors_[i]},
                                 {DNNL_ARG_DIFF_WEIGHTS, gradients_[i]}});
      if (i > 0) {
        run(layers[i].to_input, {{DNNL_ARG_DIFF_DST, errors_[i]},
                                 {DNNL_ARG_WEIGHTS, layers[i].backward_weights},
                                 {DNNL_ARG_DIFF_SRC, errors_[i - 1]}});
        const auto error = values_of(errors_[i - 1]);
        std::transform(error.begin(), error.end(), values_of(activations_[i]).begin(),
                       error.begin(), [](float slope, float relu) { return relu > 0 ? slope : 0; });
      }
    }
  }

  memory& gradient(std::size_t layer_index) { return gradients_[layer_index]; }

 private:
  void run(const dnnl::primitive& primitive, std::unordered_map<int, memory> arguments) {
    arguments.emplace(DNNL_ARG_SCRATCHPAD, scratch_);
    primitive.execute(stream_, arguments);
    stream_.wait();
  }

  dnnl::stream stream_;
  memory scratch_;
  std::vector<memory> activations_;  // The input, then each layer's output.
  std::vector<memory> errors_;       // The loss's derivative by each layer's output.
  std::vector<memory> gradients_;
};

class onednn_network final : public network {
 public:
  explicit onednn_network(const network_shape& shape)
      : shape_(shape), parameters_(shape.parameter_count()) {}

  void set_parameters(std::span<const float> parameters) override {
    check_parameters(shape_, parameters);
    std::copy(parameters.begin(), parameters.end(), parameters_.begin());
    parameters_loaded_ = false;
  }

  std::vector<float> forward(const squares& inputs, const parallel_for& spread) override {
    check_inputs(shape_, inputs);
    prepare(inputs, false);
    std::vector<float> outputs(inputs.count() * output_size());
    spread(inputs.count(), [&](std::size_t i) {
      const auto output = workspaces_[i].forward(layers_, inputs, i);
      std::copy(output.begin(), output.end(), &outputs[i * output.size()]);
    });
    return outputs;
  }

  double differentiate(const examples& batch, std::span<float> gradient,
                       const parallel_for& spread) override {
    check_examples(shape_, batch, gradient);
    prepare(batch.inputs, true);
    const std::size_t count = batch.inputs.count();
    std::vector<double> losses(count);
    spread(count, [&](std::size_t i) {
      const auto output = workspaces_[i].forward(layers_, batch.inputs, i);
      const auto target = batch.targets.subspan(i * output.size());
      const auto error = workspaces_[i].output_error();
      const float weight = batch.importance[i] / static_cast<float>(batch.targets.size());
      double squared = 0;
      for (std::size_t j = 0; j < output.size(); ++j) {
        const float miss = output[j] - target[j];
        squared += miss * miss;
        error[j] = 2 * weight * miss;
      }
      losses[i] = weight * squared;
      workspaces_[i].backward(layers_);
    });
    sum_gradients(count, gradient);
    return std::accumulate(losses.begin(), losses.end(), 0.0);
  }

 private:
  [[nodiscard]] std::size_t output_size() const {
    return layers_.back().output.get_size() / sizeof(float);
  }

  void prepare(const squares& inputs, bool learns) {
    stay_on_this_thread();
    if (inputs.side != side_ || (learns && !layers_.front().to_weights)) {
      workspaces_.clear();
      layers_.clear();
      for (int index = 0; index < shape_.layers; ++index) {
        layers_.emplace_back(shape_, index, inputs.side - 2 * index, learns, engine_);
      }
      side_ = inputs.side;
      parameters_loaded_ = false;
    }
    while (workspaces_.size() < inputs.count()) {
      workspaces_.emplace_back(layers_, engine_);
    }
    if (!parameters_loaded_) {
      for (layer& each : layers_) {
        const memory flat(each.flat, engine_, &parameters_[each.first_parameter]);
        reorder(flat, each.weights);
        if (each.backward_weights) {
          reorder(flat, each.backward_weights);
        }
      }
      parameters_loaded_ = true;
    }
  }

  /// Always in the batch's order, so that rounding is the same at every width.
  void sum_gradients(std::size_t count, std::span<float> gradient) {
    for (std::size_t index = 0; index < layers_.size(); ++index) {
      const memory& total = workspaces_.front().gradient(index);
      const auto sums = values_of(total);
      for (std::size_t i = 1; i < count; ++i) {
        std::transform(sums.begin(), sums.end(), values_of(workspaces_[i].gradient(index)).begin(),
                       sums.begin(), std::plus());
      }
      const layer& each = layers_[index];
      reorder(total, memory(each.flat, engine_, &gradient[each.first_parameter]));
    }
  }

  void reorder(memory from, memory to) {
    dnnl::reorder(from, to).execute(stream_, from, to);
    stream_.wait();
  }

  network_shape shape_;
  std::vector<float> parameters_;
  bool parameters_loaded_ = false;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  int side_ = 0;
  std::vector<layer> layers_;
  std::vector<workspace> workspaces_;
};

}  // namespace

std::unique_ptr<network> make_onednn_network(const network_shape& shape) {
  return std::make_unique<onednn_network>(shape);
}

}  // namespace upscale
