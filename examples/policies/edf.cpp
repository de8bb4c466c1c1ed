// Earliest deadline first: every partition takes whichever task must be done soonest. Shares play
// no part, so a stage without a deadline gets only what is left.
#include <algorithm>
#include <spillway/policy.hpp>

namespace {
using namespace std::chrono_literals;
using seconds = std::chrono::duration<double>;

class earliest_deadline_first final : public spillway::policy {
 public:
  earliest_deadline_first(const spillway::device_info& device, const spillway::options& with)
      : device_(device), field_(with.get<std::string>("field", "deadline_ms")) {
    const bool any_deadline = std::ranges::any_of(
        device.stages, [](const auto& stage) { return stage.deadline.has_value(); });
    for (std::size_t stage = 0; stage < device.stages.size(); ++stage) {
      if (device.stages[stage].runs_here) {
        // Steps that yield run in the background, where an urgent task displaces them at once.
        const bool can_wait = any_deadline && !device.stages[stage].deadline;
        everyone_.push_back({.stage = stage, .rank = can_wait ? 1 : 0, .yields = can_wait});
      }
    }
  }

  std::vector<spillway::lease> decide(const spillway::device_load& /*load*/) override {
    return {device_.partitions, everyone_};
  }

  // A task may bring a deadline of its own, in milliseconds from when it was due.
  double rank(const spillway::waiting_task& waiting) override {
    const spillway::json& fields = waiting.item.fields();
    if (const auto own = fields.find(field_); own != fields.end() && own->is_number()) {
      return seconds(waiting.due + 1ms * own->get<double>()).count();
    }
    return seconds(waiting.due + device_.stages[waiting.stage].deadline.value_or(24h)).count();
  }

 private:
  spillway::device_info device_;
  std::string field_;
  spillway::lease everyone_;
};

}  // namespace

SPILLWAY_POLICY(earliest_deadline_first)
