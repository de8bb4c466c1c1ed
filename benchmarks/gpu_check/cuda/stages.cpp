#include <nlohmann/json.hpp>
#include <optional>
#include <spillway/plugin.hpp>

#include "benchmarks/gpu_check/cuda/square_product.hpp"

// The stages of gpu-check's pipelines. They use the public API alone.
namespace spillway::gpu_check {
namespace {

using namespace std::chrono_literals;

cudaStream_t stream_of(const context& ctx) { return static_cast<cudaStream_t>(ctx.stream()); }

struct gpu_stage {
  static inline const stage_traits traits{.devices = {"gpu"}};
};

/// Launches `kernels` that each fill the step's SMs for `us`.
class hold_stage : public gpu_stage {
 public:
  explicit hold_stage(const options& with)
      : kernels_(with.get<int>("kernels")), time_(with.get<int>("us")) {}

  void step(const task& /*input*/, context& ctx) const {
    for (int launched = 0; launched < kernels_; ++launched) {
      hold(stream_of(ctx), blocks_to_fill(ctx.sm_count()), time_);
      ctx.pace();
    }
  }

 private:
  int kernels_;
  std::chrono::microseconds time_;
};

/// Writes its tensor late, so that a reader which does not wait for it finds other bytes.
struct fill_stage : gpu_stage {
  static task step(const task& input, context& ctx) {
    tensor words = ctx.allocate(dtype::uint32, {3'000'001});
    void* address = words.mutable_data();
    hold(stream_of(ctx), 1, 3ms);
    fill(stream_of(ctx), address, words.size(), input.index());
    ctx.pace();
    return input.derive().set_tensor("words", std::move(words));
  }
};

/// The same from the step's second GPU, while its own stream has nothing to wait for.
struct fill_from_afar_stage : gpu_stage {
  static task step(const task& input, context& ctx) {
    const held_gpu own = ctx.gpus().at(0);
    const held_gpu far = ctx.gpus().at(1);
    auto* const stream = static_cast<cudaStream_t>(far.stream);
    tensor words = ctx.allocate(dtype::uint32, {3'000'001});
    void* address = words.mutable_data();
    upscale::check(cudaStreamSynchronize(stream_of(ctx)), "wait for an allocation");

    upscale::check(cudaSetDevice(far.ordinal), "choose the second GPU");
    void* made = nullptr;
    upscale::check(cudaMallocAsync(&made, words.size_bytes(), stream), "allocate on it");
    hold(stream, 1, 3ms);
    fill(stream, made, words.size(), input.index());
    upscale::check(
        cudaMemcpyPeerAsync(address, own.ordinal, made, far.ordinal, words.size_bytes(), stream),
        "copy between the GPUs");
    upscale::check(cudaFreeAsync(made, stream), "free its memory");
    ctx.pace();
    return input.derive().set_tensor("words", std::move(words));
  }
};

unsigned wrong_words(const tensor& words, unsigned seed, context& ctx) {
  tensor wrong = ctx.to_device(tensor(dtype::uint32, {1}));
  count_wrong(stream_of(ctx), words.data(), words.size(), seed,
              static_cast<unsigned*>(wrong.mutable_data()));
  ctx.pace();
  return wrong.values<std::uint32_t>()[0];
}

struct verify_stage : gpu_stage {
  static task step(const task& input, context& ctx) {
    const bool arrived_on_gpu = input.tensor("words").on_gpu();
    return input.derive()
        .set_field("arrived_on_gpu", arrived_on_gpu)
        .set_field("wrong_words",
                   wrong_words(ctx.to_device(input.tensor("words")), input.index(), ctx));
  }
};

/// Keeps 64 MiB from step to step, and adds its wrong words to those that the task has counted.
class model_stage : public gpu_stage {
 public:
  explicit model_stage(const options& with) : seed_(with.get<int>("seed")) {}

  void start(context& ctx) {
    words_ = ctx.allocate(dtype::uint32, {16 << 20});
    fill(stream_of(ctx), words_.mutable_data(), words_.size(), seed_);
  }

  task step(task input, context& ctx) const {
    const unsigned so_far = input.fields().value("wrong_words", 0U);
    return input.set_field("wrong_words", so_far + wrong_words(words_, seed_, ctx));
  }

 private:
  int seed_;
  tensor words_;
};

struct illegal_address_stage : gpu_stage {
  static void step(const task& /*input*/, context& ctx) { fill(stream_of(ctx), nullptr, 1, 0); }
};

/// Emits its speed at the end. It is stateful, as training is, so it has one instance.
class products_stage : public gpu_stage {
 public:
  void start(context& ctx) {
    product_.emplace();
    memory_ = ctx.allocate(dtype::uint8, {static_cast<std::int64_t>(product_->bytes())});
    product_->prepare(memory_.mutable_data(), stream_of(ctx));
  }

  void step(const task& /*input*/, context& ctx) {
    if (steps_++ == square_product::warm_up_steps) {
      began_ = steady::now();
      sm_sum_ = 0;
    }
    sm_sum_ += ctx.sm_count();
    void* address = memory_.mutable_data();
    for (int launched = 0; launched < square_product::products_per_step; ++launched) {
      product_->launch(address, stream_of(ctx), ctx.sm_count());
      ctx.pace();
    }
  }

  [[nodiscard]] task finish() const {
    const double timed = steps_ - square_product::warm_up_steps;
    return task()
        .set_field("teraflops", product_->teraflops(timed * square_product::products_per_step,
                                                    seconds_since(began_)))
        .set_field("mean_sms", sm_sum_ / timed);
  }

  [[nodiscard]] task save() const { return task().set_field("steps", steps_); }
  void restore(const task& state) { steps_ = state.field("steps"); }

 private:
  std::optional<square_product> product_;
  tensor memory_;
  int steps_ = 0;
  double sm_sum_ = 0;
  steady::time_point began_;
};

}  // namespace
}  // namespace spillway::gpu_check

SPILLWAY_PLUGIN(stages) {
  using namespace spillway::gpu_check;
  stages.add<hold_stage>("hold");
  stages.add<fill_stage>("fill");
  stages.add<fill_from_afar_stage>("fill-from-afar");
  stages.add<verify_stage>("verify");
  stages.add<model_stage>("model");
  stages.add<illegal_address_stage>("illegal-address");
  stages.add<products_stage>("products");
}
