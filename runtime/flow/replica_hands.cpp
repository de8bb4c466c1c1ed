#include "runtime/flow/replica_hands.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace spillway {

replica_hands::replica_hands(const planned_stage& stage, int rank) {
  const std::vector<replica_place> places = replica_places(stage);
  for (std::size_t replica = 0; replica < places.size(); ++replica) {
    if (places[replica].rank == rank) {
      players_.push_back(
          {replica, places[replica], std::vector<versioned_task>(stage.follows.size())});
    }
  }
}

void replica_hands::accept(flow_message::hand dealt, run_time now) {
  const auto holder = std::ranges::find(players_, dealt.replica, &player::replica);
  if (holder == players_.end() || dealt.leaders.size() != holder->leaders.size()) {
    throw std::runtime_error("it dealt tasks to a replica that this node does not have");
  }
  holder->hands.emplace_back(std::move(dealt), now);
}

std::optional<replica_hands::turn> replica_hands::next(device_id device, const instance_pool& pool,
                                                       std::uint64_t epoch) const {
  const player* chosen = nullptr;
  for (const player& each : players_) {
    if (each.place.device == device && !each.hands.empty() &&
        each.hands.front().first.epoch <= epoch && pool[each.place.instance].is_idle() &&
        (chosen == nullptr || each.played < chosen->played)) {
      chosen = &each;
    }
  }
  if (chosen == nullptr) {
    return std::nullopt;
  }
  const auto& [hand, since] = chosen->hands.front();
  return turn{chosen->place.instance, hand.last, since};
}

std::size_t replica_hands::position_of(const stint& work) const {
  const auto has_it = [&](const player& each) {
    return each.place.device == work.device && each.place.instance == work.instance;
  };
  return std::ranges::find_if(players_, has_it) - players_.begin();
}

void replica_hands::play(stint& work) {
  player& own = players_[position_of(work)];
  flow_message::hand hand = std::move(own.hands.front().first);
  own.hands.pop_front();
  for (std::size_t position = 0; position < own.leaders.size(); ++position) {
    if (hand.leaders[position].version > 0) {
      own.leaders[position] = std::move(hand.leaders[position]);
    }
  }
  own.playing = true;
  work.epoch = hand.epoch;
  work.leaders = own.leaders;
  work.inputs = std::move(hand.parcels);
  work.batch = work.inputs.size();
}

void replica_hands::settle(const stint& work) {
  player& own = players_[position_of(work)];
  own.played += std::exchange(own.playing, false) ? 1 : 0;
}

std::size_t replica_hands::replica_of(const stint& work) const {
  return players_[position_of(work)].replica;
}

std::size_t replica_hands::waiting_tasks() const {
  std::size_t tasks = 0;
  for (const player& each : players_) {
    for (const auto& [hand, since] : each.hands) {
      tasks += hand.parcels.size();
    }
  }
  return tasks;
}

std::optional<std::uint64_t> replica_hands::take_news() {
  const std::uint64_t played = std::ranges::min_element(players_, {}, &player::played)->played;
  return played > std::exchange(reported_, played) ? std::optional(played) : std::nullopt;
}

}  // namespace spillway
