// Least attained service: the task that has had least device time goes next. So short tasks pass
// long ones, between the steps of those, though nobody knows beforehand which are short.
#include <spillway/policy.hpp>

namespace {
using namespace std::chrono_literals;

class least_attained_service final : public spillway::policy {
 public:
  least_attained_service(const spillway::device_info& device, const spillway::options& with)
      : partitions_(device.partitions),
        quantum_(with.get<std::chrono::nanoseconds>("quantum", 1ms)) {
    if (quantum_ <= 0ns) {
      with.refuse("quantum", "must be above 0");
    }
    for (std::size_t stage = 0; stage < device.stages.size(); ++stage) {
      if (device.stages[stage].runs_here) {
        everyone_.push_back({.stage = stage});
      }
    }
  }

  std::vector<spillway::lease> decide(const spillway::device_load& /*load*/) override {
    return {partitions_, everyone_};
  }

  // Within one quantum, tasks are equals, and the one that has waited longest goes first.
  double rank(const spillway::waiting_task& waiting) override {
    const auto quanta = waiting.served / quantum_;
    return static_cast<double>(quanta);
  }

 private:
  std::size_t partitions_;
  std::chrono::nanoseconds quantum_;
  spillway::lease everyone_;
};

}  // namespace

SPILLWAY_POLICY(least_attained_service)
