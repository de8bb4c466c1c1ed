#include "transport/switchboard.hpp"

#include <stdexcept>

namespace spillway::transport {

void switchboard::send(int rank, collective_piece piece) {
  if (rank == rank_) {
    receive(std::move(piece));
  } else {
    to_peer_(rank, std::move(piece));
  }
}

void switchboard::receive(collective_piece piece) {
  {
    const std::scoped_lock lock(mutex_);
    line& used = lines_[{piece.group, piece.from, piece.to}];
    if (piece.call.empty()) {
      used.turns_ended = piece.turn + 1;
    } else {
      used.waiting.push_back(std::move(piece));
    }
  }
  changed_.notify_all();
}

std::optional<collective_piece> switchboard::take(std::size_t group, int from, int to,
                                                  std::uint64_t turn,
                                                  std::chrono::nanoseconds limit) {
  std::unique_lock lock(mutex_);
  line& used = lines_[{group, from, to}];
  const bool answered = changed_.wait_for(
      lock, limit, [&] { return closed_ || !used.waiting.empty() || used.turns_ended > turn; });
  std::optional<collective_piece> next;
  if (!used.waiting.empty()) {
    next = std::move(used.waiting.front());
    used.waiting.pop_front();
  } else if (answered) {
    next = {.group = group, .from = from, .to = to, .turn = turn};
  }
  lock.unlock();
  expect_open();
  return next;
}

void switchboard::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
}

void switchboard::expect_open() {
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    throw std::runtime_error("the run ended while it waited for the other replicas");
  }
}

}  // namespace spillway::transport
