#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "runtime/flow/task_queue.hpp"
#include "runtime/recovery/epoch_messages.hpp"

namespace spillway {

/// Learns how much input a stage gets for each task of its sources.
class intake_gauge {
 public:
  /// True when it has seen twice as much as the last time that it said so.
  bool record(const parcel& arrived) {
    const std::uint64_t index = arrived.item.index();
    lowest_ = std::min(lowest_, index);
    highest_ = std::max(highest_, index);
    bytes_ += static_cast<double>(arrived.bytes);
    return std::has_single_bit(++tasks_);
  }

  /// How many of the sources' tasks come to no more than `limit`, rounded down to a power of two.
  [[nodiscard]] std::uint64_t positions_within(queue_size limit) const {
    if (tasks_ == 0) {
      return std::min<std::uint64_t>(first_guess, limit.tasks);
    }
    const double times_over =
        std::min(static_cast<double>(limit.tasks) / static_cast<double>(tasks_),
                 static_cast<double>(limit.bytes) / bytes_);
    const double positions = times_over * static_cast<double>(highest_ - lowest_ + 1);
    return std::bit_floor(static_cast<std::uint64_t>(std::min(positions, most_positions)));
  }

 private:
  static constexpr std::uint64_t first_guess = 256;
  static constexpr double most_positions = 1 << 16;

  std::uint64_t lowest_ = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t highest_ = 0;
  std::uint64_t tasks_ = 0;
  double bytes_ = 0;
};

}  // namespace spillway
