#pragma once

#include <spillway/plugin.hpp>
#include <stdexcept>

// A stage of each kind that planning tells apart. The tests add them directly and as a plug-in.
namespace spillway::test {

struct trainer {
  static inline const stage_traits traits{.outputs = {"weights", "loss"}};
  void step(const task&) {}
  static task save() { return {}; }
  void restore(const task&) {}
};

struct batcher {
  static inline const stage_traits traits{.batch = 32};
  void step(const batch&) {}
};

struct computing_source {
  static generator produce() { return {}; }
};

struct source_and_step : computing_source {
  void step(const task&) {}
};

struct missing_model {
  missing_model() { throw std::runtime_error("no model"); }
  void step(const task&) {}
};

}  // namespace spillway::test
