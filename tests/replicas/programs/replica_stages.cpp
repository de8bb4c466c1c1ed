// A model small enough to train in a test: a linear fit, by gradient descent.
#include <cmath>
#include <fstream>
#include <spillway/spillway.hpp>

namespace {

using namespace spillway;

class fit {
 public:
  /// Enough for the gradient to travel in more chunks than are in flight at once.
  static constexpr std::int64_t features = 1'700'000;

  void start(context& ctx) {
    weights_.mutable_values<double>()[0] = 1 + ctx.replica();
    ctx.broadcast(weights_);
  }

  void step(const batch& samples, context& ctx) {
    // The last element counts the samples.
    tensor sum(dtype::float64, {features + 1});
    const std::span<double> gradient = sum.mutable_values<double>();
    const std::span<double> weights = weights_.mutable_values<double>();
    for (const task& sample : samples) {
      const auto feature = [&](std::int64_t position) {
        return static_cast<double>((position + 3) * (sample.index() + 5) % 17) - 8;
      };
      double error = -std::sin(sample.index());
      for (std::int64_t position = 0; position < features; ++position) {
        error += weights[position] * feature(position);
      }
      for (std::int64_t position = 0; position < features; ++position) {
        gradient[position] += error * feature(position);
      }
      ++gradient.back();
    }
    ctx.all_reduce(sum);
    for (std::int64_t position = 0; position < features; ++position) {
      weights[position] -= 0.02 / features * gradient[position] / gradient.back();
    }
    if (++steps_ == 1) {
      std::ofstream(ctx.output_path("stepped")) << ctx.replica() << '\n';
    }
  }

  [[nodiscard]] task finish(context& ctx) const {
    const std::span<const double> weights = weights_.values<double>();
    std::vector<double> some;
    for (std::int64_t position = 1; position < features; position += 1009) {
      some.push_back(weights[position]);
    }
    return task({{"node", ctx.node()}, {"steps", steps_}, {"weights", some}});
  }

  [[nodiscard]] task save() const { return task().set_tensor("weights", weights_); }
  void restore(const task& state) { weights_ = state.tensor("weights"); }

 private:
  tensor weights_{dtype::float64, {features}};
  int steps_ = 0;
};

}  // namespace

SPILLWAY_PLUGIN(stages) { stages.add<fit>("fit"); }
