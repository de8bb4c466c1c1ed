#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "transport/collective_piece.hpp"

namespace spillway::transport {

/// Holds the pieces sent to one node's replicas until they take them. Safe from any thread that
/// cannot be parked.
class switchboard {
 public:
  /// Must keep the pieces for one rank in order, and never block.
  using sender = std::function<void(int rank, collective_piece)>;

  switchboard(int rank, sender to_peer) : rank_(rank), to_peer_(std::move(to_peer)) {}

  /// A piece for a replica of this node is handed over as it is.
  void send(int rank, collective_piece piece);
  void receive(collective_piece piece);

  /// The next piece that `from` has sent `to`, or else one with no call if `from` has ended `turn`.
  /// Nothing if neither has happened within `limit`.
  std::optional<collective_piece> take(std::size_t group, int from, int to, std::uint64_t turn,
                                       std::chrono::nanoseconds limit);

  /// From now on `take` and `expect_open` throw std::runtime_error, also for those that wait.
  void close();
  void expect_open();

 private:
  struct line {
    std::deque<collective_piece> waiting;
    std::uint64_t turns_ended = 0;
  };

  int rank_;
  sender to_peer_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// By group, sender and receiver.
  std::map<std::tuple<std::size_t, int, int>, line> lines_;
  bool closed_ = false;
};

}  // namespace spillway::transport
