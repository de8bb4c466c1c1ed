#include "runtime/flow/round_dealer.hpp"

#include <algorithm>

namespace spillway {
namespace {

/// One being played and one on its way, so that no replica waits for the dealer.
constexpr std::uint64_t rounds_ahead = 2;

}  // namespace

round_dealer::round_dealer(const planned_stage& stage, stage_id id)
    : stage_(id),
      places_(replica_places(stage)),
      round_tasks_(stage.replicas * stage.batch),
      dealt_versions_(stage.follows.size()) {
  for (const int rank : stage.hosts) {
    played_[rank] = 0;
  }
}

bool round_dealer::can_deal(bool input_has_ended) const {
  const auto keeps_up = [&](const auto& node) { return dealt_ < node.second + rounds_ahead; };
  return !dealt_last_ && (input_has_ended || !wants_input()) &&
         std::ranges::all_of(played_, keeps_up);
}

std::vector<std::pair<int, flow_message::hand>> round_dealer::deal(
    std::vector<versioned_task> leaders, std::uint64_t epoch) {
  ++dealt_;
  dealt_last_ = collected_.empty();
  for (std::size_t position = 0; position < leaders.size(); ++position) {
    if (leaders[position].version == dealt_versions_[position]) {
      leaders[position] = {};
    } else {
      dealt_versions_[position] = leaders[position].version;
    }
  }
  std::vector<std::pair<int, flow_message::hand>> hands;
  hands.reserve(places_.size());
  for (std::size_t replica = 0; replica < places_.size(); ++replica) {
    hands.emplace_back(places_[replica].rank,
                       flow_message::hand{stage_, replica, {}, leaders, dealt_last_, epoch});
  }
  for (std::size_t position = 0; position < collected_.size(); ++position) {
    hands[position % hands.size()].second.parcels.push_back(std::move(collected_[position]));
  }
  collected_.clear();
  return hands;
}

}  // namespace spillway
