#include "runtime/flow/lag_window.hpp"

#include <algorithm>

namespace spillway {

void lag_window::add_input(std::optional<std::uint64_t> position) {
  ++pending_;
  if (!position || *position < first_new_) {
    return;
  }
  counted_ = counting_ == *position ? counted_ + 1 : 1;
  counting_ = *position;
  fan_out_ = std::max(fan_out_, counted_);
  first_fruitful_ = first_fruitful_.value_or(*position);
}

void lag_window::end_step(std::uint64_t inputs, std::uint64_t version) {
  drop(inputs);
  if (first_fruitful_) {
    versions_a_step_ = std::max({versions_a_step_, version - version_at_step_, std::uint64_t{1}});
  }
}

void lag_window::drop(std::uint64_t inputs) { pending_ -= std::min(inputs, pending_); }

// For those that are not resolved.
std::uint64_t lag_window::room_for_tasks() const {
  const std::uint64_t steps = versions_a_step_ == 0 ? 1 : max_lag_ / versions_a_step_ + 1;
  const std::uint64_t room = steps * batch_ - std::min(steps * batch_, pending_);
  if (!first_fruitful_ || resolved_ <= *first_fruitful_) {
    return pending_ < batch_ ? 1 : 0;
  }
  // The fan-out is trusted for no more tasks than it has been seen on.
  const std::uint64_t tasks = std::min(room / fan_out_, resolved_ - *first_fruitful_);
  return pending_ == 0 ? std::max<std::uint64_t>(tasks, 1) : tasks;
}

std::uint64_t lag_window::grant(bool takes_short_batches) {
  const bool must_fill = !takes_short_batches && pending_ < batch_;
  granted_ = std::max(granted_, resolved_ + std::max<std::uint64_t>(room_for_tasks(), must_fill));
  return granted_;
}

bool lag_window::is_stuck() const {
  return pending_ > 0 &&
         (end_ ? resolved_ >= *end_ : resolved_ >= granted_ && room_for_tasks() == 0);
}

}  // namespace spillway
