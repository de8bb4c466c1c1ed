#include "runtime/stages/port.hpp"

#include <fmt/format.h>

#include <spillway/error.hpp>
#include <spillway/plugin.hpp>

#include "runtime/data/lineage.hpp"
#include "runtime/stages/built_in.hpp"

namespace spillway {
namespace {

constexpr std::size_t most_tasks = 64;
constexpr std::size_t most_bytes = std::size_t{16} << 20;

template <class Condition>
bool wait(std::condition_variable& change, std::unique_lock<std::mutex>& lock, duration patience,
          Condition is_met) {
  constexpr duration longest = std::chrono::years(100);  // More could overflow the clock.
  return is_met() || (patience > duration::zero() &&
                      change.wait_for(lock, std::min(patience, longest), is_met));
}

void require_program(const std::shared_ptr<port>& link) {
  if (!link) {
    throw std::logic_error(
        "an inlet or an outlet needs a program at its other end. Run the pipeline with "
        "spillway::embedded_run.");
  }
}

class inlet {
 public:
  static inline const stage_traits traits{.only_waits = true, .live = true};

  explicit inlet(std::shared_ptr<port> link = {}) : link_(std::move(link)) {}

  void start(context& ctx) const {
    require_program(link_);
    link_->set_waker(ctx.waker());
  }

  [[nodiscard]] generator produce() const {
    for (port::input found = link_->poll(); !found.has_ended; found = link_->poll()) {
      if (found.next) {
        co_yield *std::move(found.next);
      } else {
        co_yield wait_until{never};
      }
    }
  }

 private:
  std::shared_ptr<port> link_;
};

class outlet {
 public:
  static inline const stage_traits traits{.only_waits = true, .batch = most_tasks};

  explicit outlet(std::shared_ptr<port> link = {}) : link_(std::move(link)) {}

  void start() const { require_program(link_); }
  void step(const batch& results) const { link_->hand_over(results); }

 private:
  std::shared_ptr<port> link_;
};

}  // namespace

bool port::push(task input, duration patience) {
  const std::size_t weight = detail::task_access::weight_bytes(input);
  std::unique_lock lock(mutex_);
  if (!wait(program_may_go_on_, lock, patience, [&] {
        return has_ended_ || is_closed_ || (tasks_.size() < most_tasks && bytes_ < most_bytes);
      })) {
    return false;
  }
  if (failure_) {
    throw run_error(*failure_);
  }
  if (is_closed_ || has_ended_) {
    throw std::logic_error(fmt::format("the inlet \"{}\" is closed", stage_));
  }
  tasks_.emplace_back(std::move(input), weight);
  bytes_ += weight;
  wake_inlet(std::move(lock));
  return true;
}

void port::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  program_may_go_on_.notify_all();
  wake_inlet(std::move(lock));
}

void port::wake_inlet(std::unique_lock<std::mutex> lock) {
  if (std::exchange(inlet_sleeps_, false)) {
    const std::function<void()> wake = wake_;
    lock.unlock();
    wake();
  }
}

std::optional<task> port::take(duration patience) {
  std::unique_lock lock(mutex_);
  wait(program_may_go_on_, lock, patience, [&] { return has_ended_ || !tasks_.empty(); });
  if (tasks_.empty()) {
    if (failure_) {
      throw run_error(*failure_);
    }
    return std::nullopt;
  }
  task result = std::move(tasks_.front().first);
  tasks_.pop_front();
  if (tasks_.empty()) {
    all_taken_.notify_all();
  }
  return result;
}

void port::keep_all() {
  const std::scoped_lock lock(mutex_);
  keeps_all_ = true;
  all_taken_.notify_all();
}

void port::end(std::optional<std::string> failure) {
  const std::scoped_lock lock(mutex_);
  has_ended_ = true;
  failure_ = std::move(failure);
  program_may_go_on_.notify_all();
  all_taken_.notify_all();
}

void port::set_waker(std::function<void()> wake) {
  const std::scoped_lock lock(mutex_);
  wake_ = std::move(wake);
}

port::input port::poll() {
  const std::scoped_lock lock(mutex_);
  if (tasks_.empty()) {
    inlet_sleeps_ = !is_closed_;
    return {.has_ended = is_closed_};
  }
  auto [next, weight] = std::move(tasks_.front());
  tasks_.pop_front();
  bytes_ -= weight;
  program_may_go_on_.notify_one();
  return {.next = std::move(next)};
}

void port::hand_over(const batch& results) {
  std::unique_lock lock(mutex_);
  if (has_ended_) {
    return;
  }
  for (const task& result : results) {
    tasks_.emplace_back(result, 0);
  }
  program_may_go_on_.notify_all();
  all_taken_.wait(lock, [&] { return tasks_.empty() || keeps_all_ || has_ended_; });
}

std::unique_ptr<detail::any_stage> make_inlet(std::shared_ptr<port> link) {
  return std::make_unique<detail::stage_adapter<inlet>>(link);
}

std::unique_ptr<detail::any_stage> make_outlet(std::shared_ptr<port> link) {
  return std::make_unique<detail::stage_adapter<outlet>>(link);
}

void add_ports(registry& stages) {
  stages.add<inlet>("inlet");
  stages.add<outlet>("outlet");
}

}  // namespace spillway
