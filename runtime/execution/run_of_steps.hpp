#pragma once

#include <spillway/context.hpp>

namespace spillway {

/// An instance for which each call has a fixed cost, such as a round trip to a worker, and that can
/// take several cheap steps in one.
class takes_runs {
 public:
  struct progress {
    /// The first so many inputs have had their steps.
    std::size_t completed = 0;
    /// The next one's has thrown, which the next call of `step` will throw again.
    bool has_failed = false;
  };

  virtual ~takes_runs() = default;
  /// Takes a step on each input in turn, until one fails or they have taken long enough. Each
  /// output descends from its own input. If this throws, any of them may be to blame.
  virtual progress step_each(const batch& inputs, context& ctx) = 0;
};

}  // namespace spillway
