#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace spillway::gpu {

/// Wakes one thread. A ring is kept until it is heard, and neither side takes a lock, so a parked
/// thread can hold up nobody.
class doorbell {
 public:
  using time_point = std::chrono::steady_clock::time_point;

  void ring();
  /// False if `deadline` came first.
  bool wait(time_point deadline = time_point::max());

 private:
  enum state : std::uint32_t { silent, rung, listening };
  std::atomic<std::uint32_t> state_ = silent;
};

}  // namespace spillway::gpu
