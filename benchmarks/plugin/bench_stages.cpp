#include <algorithm>
#include <chrono>
#include <spillway/spillway.hpp>

namespace {

using namespace spillway;

/// Each step adds `bytes` of floats up over the replicas, and emits how long that took.
class timed_all_reduce {
 public:
  explicit timed_all_reduce(const options& with) : bytes_(with.get<std::int64_t>("bytes")) {}

  void start() { values_ = tensor(dtype::float32, {bytes_ / 4}); }

  task step(const batch& /*inputs*/, context& ctx) {
    std::ranges::fill(values_.mutable_values<float>(), 1);
    tensor nothing;
    ctx.broadcast(nothing);  // So that all begin together.
    const auto began = ctx.elapsed();
    ctx.all_reduce(values_);
    const std::chrono::duration<double> taken = ctx.elapsed() - began;
    const auto sum = static_cast<float>(ctx.replicas());
    if (std::ranges::count(values_.values<float>(), sum) != bytes_ / 4) {
      throw std::runtime_error("the sum is wrong");
    }
    return task().set_field("seconds", taken.count());
  }

  static task save() { return {}; }
  static void restore(const task& /*state*/) {}

 private:
  std::int64_t bytes_;
  tensor values_;
};

}  // namespace

SPILLWAY_PLUGIN(stages) { stages.add<timed_all_reduce>("timed-all-reduce"); }
