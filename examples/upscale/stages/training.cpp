#include <algorithm>
#include <array>
#include <chrono>

#include "detail.hpp"
#include "learner.hpp"
#include "picture_file.hpp"
#include "stages.hpp"
#include "training_set.hpp"

namespace upscale {
namespace {

/// Emits batches of patches: `steps` of them on the main output for `train`, and beside every
/// second one a batch for `fine-tune`, which then gets `closing_steps` more to adapt the last
/// weights. Backpressure keeps the two stages in step.
class patches {
 public:
  static inline const stage_traits traits{.outputs = {"tuning"}, .writes_files = true};

  explicit patches(const options& with)
      : steps_(at_least(1, with, "steps", 1600)),
        closing_steps_(at_least(0, with, "closing_steps", steps_ / 6)),
        count_(at_least(1, with, "count", 16)),
        tuning_(with.get("tuning", true)) {}

  generator produce(context& ctx) {
    const json photos = ctx.latest().field("photos");
    training_set parts(photos.size());
    for (const json& photo : photos) {
      parts.add(read_picture(original_path(ctx, photo.at("name"))));
      co_yield next_step{};
    }
    if (parts.empty()) {
      ctx.log("every photo is too narrow to learn from, so the result will equal bicubic");
      co_return;
    }
    const std::int64_t end = std::int64_t{steps_} + (tuning_ ? closing_steps_ : 0);
    while (position_ < end) {
      const std::int64_t step = position_++;
      if (tuning_ && (step % 2 == 0 || step >= steps_)) {
        const double closing =
            step < steps_ ? 0 : static_cast<double>(step - steps_) / closing_steps_;
        ctx.emit("tuning", draw(parts, 2 * step + 1)
                               .set_field("progress", static_cast<double>(step) / end)
                               .set_field("closing", closing));
      }
      if (step < steps_) {
        co_yield draw(parts, 2 * step).set_field("steps", steps_);
      } else {
        co_yield next_step{};
      }
    }
  }

  [[nodiscard]] task save() const { return task().set_field("position", position_); }
  void restore(const task& state) { position_ = state.field("position"); }

 private:
  [[nodiscard]] task draw(const training_set& parts, std::uint64_t seed) const {
    const patch_batch drawn = parts.draw(count_, seed);
    return task()
        .set_tensor("inputs", tensor::of(drawn.inputs, {count_, drawn.side, drawn.side}))
        .set_tensor("targets", tensor::of(drawn.targets))
        .set_tensor("bicubic_errors", tensor::of(drawn.bicubic_errors));
  }

  int steps_;
  int closing_steps_;
  int count_;
  bool tuning_;
  std::int64_t position_ = 0;
};

/// What `train` and `fine-tune` have in common. Each publishes weights on its main output as it
/// goes, and its last ones also on `final`, for a stage that must not miss them.
class learning_stage {
 public:
  void start(context& ctx) { model_ = make_network(ctx); }

 protected:
  learning_stage(const options& with, double usual_rate, int usual_interval)
      : rate_(at_least(0.0, with, "learning_rate", usual_rate)),
        publish_every_(at_least(1, with, "publish_every", usual_interval)) {}

  static examples examples_in(const task& patches, std::span<const float> importance) {
    const tensor& inputs = patches.tensor("inputs");
    return {{static_cast<int>(inputs.shape().back()), inputs.values<float>()},
            patches.tensor("targets").values<float>(),
            importance};
  }

  double rate_;
  int publish_every_;
  learner learner_{initial_parameters(model_shape)};
  std::unique_ptr<network> model_;
};

/// Learns from scratch, with every pixel's error counting alike. Its replicas average their
/// gradients, and so keep equal weights.
class train : public learning_stage {
 public:
  static inline const stage_traits traits{.outputs = {"final"}, .devices = network_devices()};

  explicit train(const options& with) : learning_stage(with, 0.005, 50) {}

  void step(const spillway::batch& inputs, context& ctx) {
    const auto began = last_step_end_.value_or(ctx.elapsed());
    tensor sum = summed_gradient(inputs, ctx);
    tensor counts = counts_of(inputs);
    ctx.all_reduce(sum);
    ctx.all_reduce(counts);
    const std::int64_t batches = counts.values<std::int64_t>()[0];
    const std::int64_t in_run = counts.values<std::int64_t>()[1] / batches;
    const std::span<float> gradient = sum.mutable_values<float>();
    for (float& slope : gradient) {
      slope /= static_cast<float>(batches);
    }
    // Several batches at once make for fewer steps with less noise, which can be longer.
    learner_.descend(
        gradient, rate_ * std::sqrt(batches) * rate_schedule((batches_ + 0.5 * batches) / in_run));

    // Batches pile up for `fine-tune` until the first version, and it needs the last one before
    // they run out, which is when `finish` comes.
    batches_ += batches;
    if (learner_.steps == 1 || batches_ % publish_every_ < batches || batches_ == in_run) {
      publish(ctx);
    }
    samples_ += counts.values<std::int64_t>()[2];
    last_step_end_ = ctx.elapsed();
    seconds_ += std::chrono::duration<double>(*last_step_end_ - began).count();
  }

  void finish(context& ctx) {
    if (learner_.steps == 0) {
      publish(ctx);
    }
    if (ctx.replica() == 0) {
      ctx.emit("final", with_totals(weights_of(learner_)).set_field("fine_tuned", false));
    }
  }

  [[nodiscard]] task save() const {
    return with_totals(saved_learner(learner_)).set_field("batches", batches_);
  }

  void restore(const task& state) {
    learner_ = restored_learner(state);
    batches_ = state.field("batches");
    samples_ = state.field("samples");
    seconds_ = state.field("seconds");
  }

 private:
  void publish(context& ctx) const {
    ctx.emit(weights_of(learner_).set_field("trained_on", batches_));
  }

  tensor summed_gradient(const spillway::batch& inputs, context& ctx) {
    std::vector<float> gradient(learner_.parameters.size());
    std::vector<float> sum(gradient.size());
    model_->set_parameters(learner_.parameters);
    for (const task& patches : inputs) {
      const std::vector<float> alike(patches.tensor("bicubic_errors").size(), 1);
      expect_finite(model_->differentiate(examples_in(patches, alike), gradient, spread_by(ctx)));
      std::ranges::transform(sum, gradient, sum.begin(), std::plus());
    }
    return tensor::of(sum);
  }

  /// The batches, their `steps` and their patches. A replica with no input learns them by adding.
  static tensor counts_of(const spillway::batch& inputs) {
    std::array<std::int64_t, 3> counts{std::ssize(inputs)};
    for (const task& patches : inputs) {
      counts[1] += patches.field("steps").get<std::int64_t>();
      counts[2] += patches.tensor("bicubic_errors").shape().front();
    }
    return tensor::of(counts);
  }

  [[nodiscard]] task with_totals(task output) const {
    return output.set_field("samples", samples_).set_field("seconds", seconds_);
  }

  std::int64_t batches_ = 0;
  std::size_t samples_ = 0;
  double seconds_ = 0;  // From the first step's start to the last one's end, waiting included.
  std::optional<std::chrono::nanoseconds> last_step_end_;
};

/// Adapts `train`'s weights so that every photo being served gains. Plain squared error is ruled by
/// the busiest photos, and neglects smooth ones. Here each patch counts in inverse proportion to
/// bicubic's error on its photo, so a decibel is worth about the same on all of them.
class fine_tune : public learning_stage {
 public:
  static inline const stage_traits traits{.outputs = {"final", "progress"},
                                          .devices = network_devices()};

  explicit fine_tune(const options& with) : learning_stage(with, 0.001, 25) {}

  void step(const task& patches, context& ctx) {
    // Starting afresh only just after publishing gives every version a full round of adapting.
    // A version's number would not tell new weights from old ones that a recovery published again.
    const std::int64_t newest = ctx.latest().field("trained_on");
    if (batches_ % publish_every_ == 0 && newest != base_) {
      learner_ = learner(floats_of(ctx.latest().tensor("weights")));
      base_ = newest;
    }
    std::vector<float> importance = floats_of(patches.tensor("bicubic_errors"));
    for (float& each : importance) {
      each = 1 / (each + rounding_error);
    }
    const double warmth = std::min(1.0, (learner_.steps + 1.0) / warm_up_steps);
    const double rate = rate_ * warmth * (1 - patches.field("closing").get<double>());
    expect_finite(learner_.learn(*model_, examples_in(patches, importance), rate, spread_by(ctx)));
    if (++batches_ % publish_every_ == 0) {
      publish(patches.field("progress"), ctx);
    }
  }

  void finish(context& ctx) {
    publish(1, ctx);
    ctx.emit("final", weights_of(learner_).set_field("fine_tuned", true));
  }

  [[nodiscard]] task save() const {
    return saved_learner(learner_).set_field("batches", batches_).set_field("base", base_);
  }

  void restore(const task& state) {
    learner_ = restored_learner(state);
    batches_ = state.field("batches");
    base_ = state.field("base");
  }

 private:
  /// About what 8-bit samples cost in any case. Without it, a blank photo would drown the rest.
  static constexpr float rounding_error = 0.5F;
  static constexpr int warm_up_steps = 10;

  void publish(double progress, context& ctx) const {
    ctx.emit(weights_of(learner_));
    ctx.emit("progress", task().set_field("progress", progress));
  }

  std::int64_t batches_ = 0;
  std::int64_t base_ = -1;  // How many batches lie behind the weights that it started from.
};

}  // namespace

void add_training(spillway::registry& stages) {
  stages.add<patches>("patches");
  stages.add<train>("train");
  stages.add<fine_tune>("fine-tune");
}

}  // namespace upscale
