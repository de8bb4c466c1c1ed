#pragma once

#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

#include "runtime/flow/parcel.hpp"

namespace spillway {

/// Collects the parts of each group until its tokens show that no more can come.
///
/// It needs no limit of its own: every open group has a task in some queue or step upstream.
class gather_buffer {
 public:
  explicit gather_buffer(stage_id gatherer) : gatherer_(gatherer) {}

  /// A part that descends from no task of the origin is a group by itself.
  void add(parcel part);
  void add(const group_mark& spent);

  /// The number of whole groups.
  [[nodiscard]] std::size_t ready() const { return whole_.size(); }
  [[nodiscard]] const std::vector<parcel>& front() const { return whole_.front(); }
  /// The parts are in the order they were added.
  std::vector<parcel> pop();
  [[nodiscard]] bool is_empty() const { return whole_.empty() && open_.empty(); }

 private:
  struct group {
    std::uint64_t tokens = 0;
    std::vector<parcel> parts;
  };

  stage_id gatherer_;
  std::unordered_map<std::uint64_t, group> open_;
  std::deque<std::vector<parcel>> whole_;
};

}  // namespace spillway
