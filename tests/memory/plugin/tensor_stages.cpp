// A GPU tensor is made on one node and checked on another.
#include <spillway/spillway.hpp>

#include "tests/memory/patterns.hpp"

namespace {
using namespace spillway;

struct fill {
  static inline const stage_traits traits{.devices = {"gpu"}};
  task step(task input, context& ctx) {
    const std::int64_t bytes = input.index() % 2 == 0 ? test::mib : test::kib;
    return input.set_tensor("x", ctx.to_device(test::pattern(bytes, input.index())));
  }
};

struct verify {
  static inline const stage_traits traits{.devices = {"gpu", "cpu"}};
  task step(const task& input, context& ctx) {
    const tensor& arrived = input.tensor("x");
    return input.derive()
        .set_field("arrived_on_gpu", arrived.on_gpu())
        .set_field("intact", test::has_pattern(ctx.to_device(arrived), input.index()));
  }
};

}  // namespace

SPILLWAY_PLUGIN(stages) {
  stages.add<fill>("fill");
  stages.add<verify>("verify");
}
