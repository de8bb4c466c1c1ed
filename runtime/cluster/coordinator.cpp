#include "runtime/cluster/coordinator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace spillway {
namespace {
using namespace std::chrono_literals;

constexpr auto longest_silence = 20s;
constexpr auto wait_for_last_updates = 2s;

}  // namespace

coordinator::announcement coordinator::receive(int rank, control_message message,
                                               std::chrono::system_clock::time_point now) {
  members_[rank].silent_ticks = 0;
  if (auto* news = std::get_if<node_update>(&message)) {
    return update(rank, std::move(*news));
  }
  if (auto* failure = std::get_if<node_failure>(&message)) {
    return end(run_status::failed, std::move(failure->cause));
  }
  if (std::holds_alternative<node_ready>(message)) {
    members_[rank].ready = true;
    if (status_ == run_status::running && std::ranges::all_of(members_, &member::ready)) {
      return begin_run{now};
    }
  }
  return std::nullopt;
}

coordinator::announcement coordinator::update(int rank, node_update news) {
  member& sender = members_[rank];
  const node_progress before = std::exchange(progress_[rank], std::move(news.progress));
  const node_progress& after = progress_[rank];
  const bool still = after.at_rest && before.at_rest && after.last_task == before.last_task &&
                     after.messages_sent == before.messages_sent &&
                     after.messages_received == before.messages_received;
  if (still) {
    ++sender.updates_at_rest;
  } else {
    // Every node must be seen at rest again after this, or their moments might not overlap.
    for (member& each : members_) {
      each.updates_at_rest = 0;
    }
  }
  sender.gone = sender.gone || news.last;
  if (std::ranges::all_of(progress_, &node_progress::finished)) {
    return end(draining_ ? run_status::interrupted : run_status::done);
  }
  if (auto stall = find_stall()) {
    return end(run_status::failed, *std::move(stall));
  }
  return std::nullopt;
}

// Nothing can ever happen again once every node is at rest and no message is on its way.
std::optional<std::string> coordinator::find_stall() const {
  std::uint64_t on_their_way = 0;
  std::vector<std::string> waits;
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (members_[rank].updates_at_rest == 0) {
      return std::nullopt;
    }
    on_their_way += progress_[rank].messages_sent - progress_[rank].messages_received;
    for (const std::string& wait : progress_[rank].waits) {
      if (std::ranges::count(waits, wait) == 0) {
        waits.push_back(wait);
      }
    }
  }
  if (on_their_way != 0) {
    return std::nullopt;
  }
  return fmt::format("the run cannot go on: {}", fmt::join(waits, "; "));
}

coordinator::announcement coordinator::lose(int rank, const std::string& cause) {
  members_[rank].gone = true;
  return end(run_status::failed, cause);
}

coordinator::announcement coordinator::drain() {
  draining_ = true;
  return drain_run{};
}

coordinator::announcement coordinator::tick() {
  if (status_ != run_status::running) {
    ++ticks_since_end_;
    return std::nullopt;
  }
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (++members_[rank].silent_ticks * update_interval > longest_silence) {
      return lose(static_cast<int>(rank),
                  fmt::format("node {} has not answered for {} s: it is frozen or cut off", rank,
                              longest_silence.count()));
    }
  }
  return std::nullopt;
}

coordinator::announcement coordinator::end(run_status status, std::string error) {
  if (status_ != run_status::running) {
    return std::nullopt;
  }
  status_ = status;
  error_ = std::move(error);
  return end_run{};
}

bool coordinator::has_ended() const {
  return status_ != run_status::running &&
         (std::ranges::all_of(members_, &member::gone) ||
          ticks_since_end_ * update_interval >= wait_for_last_updates);
}

}  // namespace spillway
