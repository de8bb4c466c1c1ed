#include <spillway/placement_policy.hpp>

namespace {

/// With `blindly`, it takes node 0 even when that is full.
class first_node final : public spillway::placement_policy {
 public:
  explicit first_node(const spillway::options& with) : blindly_(with.get<bool>("blindly", false)) {}

  spillway::spot place(const spillway::demand& wanted, std::span<const spillway::node_room> nodes,
                       std::span<const std::size_t> feasible) override {
    const std::vector<int>& gpus = nodes[feasible.front()].gpu_milli;
    const auto gpu = std::ranges::find_if(gpus, [&](int left) { return left >= wanted.gpu_milli; });
    return {blindly_ ? 0 : feasible.front(), static_cast<std::size_t>(gpu - gpus.begin())};
  }

 private:
  bool blindly_;
};

}  // namespace

SPILLWAY_POLICY(first_node)
