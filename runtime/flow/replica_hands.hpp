#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "runtime/flow/flow_message.hpp"
#include "runtime/flow/instance_pool.hpp"
#include "runtime/pipeline/replica_places.hpp"

namespace spillway {

/// What has been dealt to one stage's replicas on this node, and how far they have got with it.
class replica_hands {
 public:
  replica_hands(const planned_stage& stage, int rank);

  /// Throws std::runtime_error if the hand does not fit the plan.
  void accept(flow_message::hand dealt, run_time now);

  struct turn {
    std::size_t instance;
    bool last;
    run_time since;
  };
  /// Of the replicas on the device that are idle and have a hand of this epoch or an earlier one,
  /// the one that is furthest behind.
  [[nodiscard]] std::optional<turn> next(device_id device, const instance_pool& pool,
                                         std::uint64_t epoch) const;
  /// Gives a stint that begins with a step, or with `finish`, its inputs and leaders.
  void play(stint& work);
  /// The stint has ended, and left nothing to resume.
  void settle(const stint& work);

  [[nodiscard]] std::size_t replica_of(const stint& work) const;
  [[nodiscard]] std::size_t waiting_tasks() const;
  /// The rounds that all have ended, if that is more than it was at the last call.
  std::optional<std::uint64_t> take_news();

 private:
  struct player {
    std::size_t replica;
    replica_place place;
    std::vector<versioned_task> leaders;
    /// Each with the time when it came.
    std::deque<std::pair<flow_message::hand, run_time>> hands = {};
    std::uint64_t played = 0;
    bool playing = false;
  };

  [[nodiscard]] std::size_t position_of(const stint& work) const;

  std::vector<player> players_;
  std::uint64_t reported_ = 0;
};

}  // namespace spillway
