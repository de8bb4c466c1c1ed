#include "runtime/serving/admission.hpp"

#include <algorithm>

namespace spillway {
namespace {

/// Of the deadline. The rest is for the spread of the answers' times.
constexpr double aimed_for = 0.6;
/// In deadlines: a gap that ends a spell of slow answers, and a calm that lifts the limit.
constexpr int spell_gap = 20;
constexpr int calm_length = 100;
/// For each quick answer within a spell.
constexpr double probing_step = 0.05;

}  // namespace

admission::admission(std::size_t queue, std::optional<duration> deadline, std::size_t at_once)
    : queue_(queue), deadline_(deadline), at_once_(at_once), limit_(static_cast<double>(queue)) {}

admission::verdict admission::enter(run_time now) {
  if (under_way_ >= queue_) {
    return verdict::queue_is_full;
  }
  if (deadline_ && first_slow_ != never &&
      (now - std::max(last_slow_, last_refusal_)) / calm_length > *deadline_) {
    limit_ = static_cast<double>(queue_);
    peak_ = under_way_;
    first_slow_ = never;
  }
  if (deadline_ && under_way_ >= at_once_ &&
      (static_cast<double>(under_way_ + 1) > limit_ || now - moved_at_ > *deadline_)) {
    last_refusal_ = now;
    return verdict::would_be_late;
  }
  moved_at_ = under_way_ == 0 ? now : moved_at_;
  peak_ = std::max(peak_, ++under_way_);
  return verdict::admit;
}

void admission::leave(run_time entered, std::optional<std::size_t> depth, run_time now) {
  --under_way_;
  if (deadline_ && now - moved_at_ > scaled(*deadline_, aimed_for / 2)) {
    paused_until_ = now;
  }
  moved_at_ = now;
  if (deadline_ && depth) {
    learn(entered, static_cast<double>(*depth), now);
  }
}

// The time of an answer grows no faster than the depth that it met. So in proportion, a quick one
// shows a depth that is safe, and a slow one a depth that is not.
void admission::learn(run_time entered, double depth, run_time now) {
  const double in_proportion =
      depth * aimed_for * to_seconds(*deadline_) / std::max(to_seconds(now - entered), 1e-9);
  const bool in_spell = first_slow_ != never && (now - last_slow_) / spell_gap < *deadline_;
  if (in_proportion >= depth) {
    limit_ = std::max(limit_, std::min(in_proportion, limit_ + (in_spell ? probing_step : 1)));
    return;
  }
  if (depth <= static_cast<double>(at_once_)) {
    return;
  }
  first_slow_ = in_spell ? first_slow_ : now;
  last_slow_ = now;
  // One pause, such as a worker's restart, slows only those that were under way. Overload also
  // slows those that come after, and those that met no pause.
  const bool is_overload = entered > std::min(first_slow_, paused_until_);
  limit_ = std::min(limit_, is_overload ? (std::min(limit_, depth) + in_proportion) / 2
                                        : static_cast<double>(peak_));
}

}  // namespace spillway
