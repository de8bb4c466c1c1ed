#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace spillway {

/// The most tasks that fit in memory in one step of an instance, as far as it has found out. It
/// tries twice as many now and then, and less often each time that fails.
class batch_limit {
 public:
  batch_limit(std::size_t least, std::size_t most) : least_(least), most_(most), tasks_(most) {}

  [[nodiscard]] std::size_t tasks() const { return tasks_; }

  void overflowed(std::size_t tried) {
    tasks_ = std::max(least_, (tried + 1) / 2);
    fits_ = 0;
    if (std::exchange(probing_, false)) {
      fits_before_probe_ = std::min(2 * fits_before_probe_, most_fits_before_probe);
    }
  }

  void fitted(std::size_t tried) {
    if (tried < tasks_) {
      return;
    }
    if (std::exchange(probing_, false)) {
      fits_before_probe_ = fewest_fits_before_probe;
    }
    if (tasks_ < most_ && ++fits_ >= fits_before_probe_) {
      tasks_ = std::min(2 * tasks_, most_);
      fits_ = 0;
      probing_ = true;
    }
  }

 private:
  static constexpr std::size_t fewest_fits_before_probe = 8;
  static constexpr std::size_t most_fits_before_probe = 512;

  std::size_t least_;
  std::size_t most_;
  std::size_t tasks_;
  std::size_t fits_ = 0;
  std::size_t fits_before_probe_ = fewest_fits_before_probe;
  bool probing_ = false;
};

}  // namespace spillway
