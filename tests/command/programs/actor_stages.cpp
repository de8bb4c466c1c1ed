// Stages that show in their outputs how their tasks were keyed, ordered and batched.
#include <spillway/spillway.hpp>

namespace {

using namespace spillway;

/// Emits the `n` of each of its key's tasks, as they came.
class collect {
 public:
  void step(const task& input) { seen_.push_back(input.field("n")); }
  [[nodiscard]] task finish(context& ctx) const {
    return save().set_field("key", ctx.key()).set_field("node", ctx.node());
  }

  [[nodiscard]] task save() const { return task().set_field("seen", seen_); }
  void restore(const task& state) { seen_ = state.field("seen"); }

 private:
  json seen_ = json::array();
};

/// Stamps each task with the size of its batch. The batch of task 0 takes longest.
generator stamp_batch(const batch& inputs, context& ctx) {
  if (std::ranges::count(inputs, 0U, &task::index) > 0) {
    co_yield wait_until{ctx.elapsed() + std::chrono::milliseconds(100)};
  }
  for (task input : inputs) {
    co_yield input.set_field("batch", inputs.size());
  }
}

}  // namespace

SPILLWAY_PLUGIN(stages) {
  stages.add<collect>("collect");
  stages.add("stamp_batch", stamp_batch);
}
