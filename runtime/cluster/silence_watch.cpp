#include "runtime/cluster/silence_watch.hpp"

#include <algorithm>

namespace spillway {

silence_watch::silence_watch(int nodes, duration timeout)
    : interval_(interval_for(timeout)), most_silent_ticks_(timeout / interval_), nodes_(nodes) {}

duration silence_watch::interval_for(duration timeout) {
  return std::min<duration>(timeout / 8, std::chrono::milliseconds(500));
}

void silence_watch::expect_transfer(int rank, std::uint64_t bytes) {
  constexpr double slowest_bytes_per_second = 50e6;
  const double seconds = static_cast<double>(bytes) / slowest_bytes_per_second;
  std::int64_t& excused = nodes_[rank].excused_ticks;
  excused = std::max(excused, static_cast<std::int64_t>(seconds / to_seconds(interval_)));
}

std::vector<int> silence_watch::tick() {
  std::vector<int> silent;
  for (int rank = 0; rank < std::ssize(nodes_); ++rank) {
    if (watched& node = nodes_[rank]; node.excused_ticks > 0) {
      --node.excused_ticks;
    } else if (++node.silent_ticks == most_silent_ticks_) {
      silent.push_back(rank);
    }
  }
  return silent;
}

}  // namespace spillway
