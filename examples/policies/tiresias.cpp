// Tiresias-L, from Gu et al., "Tiresias: A GPU Cluster Manager for Distributed Deep Learning" (NSDI
// 2019). A job drops to the next queue whenever its service, in GPU-seconds, passes a threshold.
// Higher queues preempt lower ones, and within a queue jobs keep the order of their first starts.
#include <algorithm>
#include <spillway/job_policy.hpp>
#include <tuple>
#include <vector>

namespace {
using spillway::job;
using std::chrono::nanoseconds;

class tiresias final : public spillway::job_policy {
 public:
  explicit tiresias(const spillway::options& with)
      : thresholds_(with.get<std::vector<double>>("thresholds", {3200})) {
    if (!std::ranges::is_sorted(thresholds_) ||
        std::ranges::any_of(thresholds_, [](double each) { return each <= 0 || each > 1e9; })) {
      with.refuse("thresholds", "must be GPU-seconds up to 1e9, above 0 and ascending");
    }
  }

  void admit(spillway::job_board& board) override {
    std::vector<const job*> chosen;
    double room = board.capacity();
    for (const job* each : by_priority(board.jobs())) {
      if (each->width <= room + 1e-9) {
        room -= each->width;
        chosen.push_back(each);
      } else if (each->is_running) {
        board.preempt(*each);
      }
    }
    for (const job* each : chosen) {
      const std::size_t queue = queue_of(*each);
      if ((each->is_running || board.start(*each)) && queue < thresholds_.size()) {
        const std::chrono::duration<double> left((thresholds_[queue] - each->served_seconds) /
                                                 each->width);
        board.wake_at(board.now() + std::chrono::ceil<nanoseconds>(
                                        std::min<decltype(left)>(left, std::chrono::years(1))));
      }
    }
  }

 private:
  [[nodiscard]] std::size_t queue_of(const job& given) const {
    return std::ranges::upper_bound(thresholds_, given.served_seconds + 1e-6) - thresholds_.begin();
  }

  [[nodiscard]] std::vector<const job*> by_priority(std::span<const job* const> jobs) const {
    std::vector<std::tuple<std::size_t, nanoseconds, std::size_t>> keys;
    keys.reserve(jobs.size());
    for (const job* each : jobs) {
      keys.emplace_back(queue_of(*each), each->first_started.value_or(nanoseconds::max()),
                        keys.size());
    }
    std::ranges::sort(keys);
    std::vector<const job*> sorted;
    sorted.reserve(jobs.size());
    for (const auto& [queue, first_started, position] : keys) {
      sorted.push_back(jobs[position]);
    }
    return sorted;
  }

  std::vector<double> thresholds_;
};

}  // namespace

SPILLWAY_POLICY(tiresias)
