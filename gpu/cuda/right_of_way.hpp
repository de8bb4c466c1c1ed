#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "gpu/cuda/partitions.hpp"

namespace spillway::gpu::cuda {

/// Tells the background when the foreground is using its partitions. Stream priority alone would
/// let it in again at each gap between two of the foreground's kernels.
class right_of_way {
 public:
  /// So that a displaced step still ends, and cannot deadlock a foreground that waits for it.
  static constexpr std::chrono::milliseconds longest_hold{4};

  void take(const confined_stream& foreground);
  void release(const confined_stream& foreground);
  /// Waits while all of its partitions are taken. With any of them free, waiting would idle it.
  void give_way(const confined_stream& background);

 private:
  void add(const confined_stream& foreground, int change);

  std::mutex mutex_;
  std::condition_variable released_;
  std::array<int, max_partitions> takers_{};
};

}  // namespace spillway::gpu::cuda
