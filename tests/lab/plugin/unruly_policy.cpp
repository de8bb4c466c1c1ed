// Serves everyone for a tenth of a second, and then does what the option `how` says.
#include <cmath>
#include <spillway/policy.hpp>
#include <stdexcept>

namespace {
using namespace std::chrono_literals;

class unruly_policy final : public spillway::policy {
 public:
  unruly_policy(spillway::device_info device, const spillway::options& with)
      : device_(std::move(device)), how_(with.get<std::string>("how", "")) {}

  std::vector<spillway::lease> decide(const spillway::device_load& load) override {
    now_ = load.now;
    if (does("throw")) {
      throw std::runtime_error("out of ideas");
    }
    spillway::lease granted;
    for (std::size_t stage = 0; stage < device_.stages.size(); ++stage) {
      if ((device_.stages[stage].runs_here || does("trespass")) && !does("idle") && !naps()) {
        granted.push_back({.stage = does("invent") ? 99 : stage});
      }
    }
    return {device_.partitions + (does("miscount") ? 1 : 0), granted};
  }

  [[nodiscard]] std::optional<std::chrono::nanoseconds> wake_at() const override {
    return naps() ? std::optional(nap_end) : std::nullopt;
  }

  double rank(const spillway::waiting_task& /*waiting*/) override {
    static double calls = 0;
    return does("nan") ? NAN : does("remember") ? std::sin(++calls) : 0;
  }

 private:
  static constexpr std::chrono::nanoseconds nap_end = 20s + 3ms;

  [[nodiscard]] bool does(const char* what) const { return how_ == what && now_ > 100ms; }
  [[nodiscard]] bool naps() const { return does("nap") && now_ < nap_end; }

  spillway::device_info device_;
  std::string how_;
  std::chrono::nanoseconds now_{};
};

}  // namespace

SPILLWAY_POLICY(unruly_policy)
