#pragma once

#include <map>
#include <vector>

#include "runtime/flow/flow_message.hpp"
#include "runtime/pipeline/replica_places.hpp"

namespace spillway {

/// Deals one stage's input to its replicas, on the node of the first.
///
/// A round is `batch` tasks for each replica, dealt in turn like cards. Only the end of the input
/// makes a shorter one. A replica plays its hand whether or not its outputs have room, so that none
/// waits in a collective for one that is held up. Backpressure holds up the deal instead.
class round_dealer {
 public:
  round_dealer(const planned_stage& stage, stage_id id);

  [[nodiscard]] bool wants_input() const { return collected_.size() < round_tasks_; }
  void collect(parcel input) { collected_.push_back(std::move(input)); }
  [[nodiscard]] const std::vector<parcel>& collected() const { return collected_; }

  /// The replicas on `rank` have ended this many rounds, and their outputs have room.
  void hear(int rank, std::uint64_t rounds) { played_[rank] = rounds; }

  [[nodiscard]] bool can_deal(bool input_has_ended) const;
  /// Each replica's hand, with the rank that it goes to.
  std::vector<std::pair<int, flow_message::hand>> deal(std::vector<versioned_task> leaders,
                                                       std::uint64_t epoch);

 private:
  stage_id stage_;
  std::vector<replica_place> places_;
  std::size_t round_tasks_;
  std::vector<parcel> collected_;
  std::vector<std::uint64_t> dealt_versions_;
  std::uint64_t dealt_ = 0;
  std::map<int, std::uint64_t> played_;
  bool dealt_last_ = false;
};

}  // namespace spillway
