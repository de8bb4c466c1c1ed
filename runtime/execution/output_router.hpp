#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/lineage.hpp"
#include "runtime/flow/stint.hpp"

namespace spillway {

/// Gives what one instance emits its id, inherited fields, version stamps and group marks, and
/// addresses it to each consumer.
class output_router {
 public:
  output_router(const plan& planned, stage_id stage, int rank, std::size_t instance);

  /// Outputs now descend from these, whose tasks and marks are moved out.
  void open(std::span<parcel> inputs);
  /// Outputs now come from a call with no input: "start" or "finish".
  void open(const char* call);
  /// What a source emits from now on was due at this time.
  void set_due(run_time due) { due_ = due; }
  [[nodiscard]] const batch& inputs() const { return inputs_; }

  /// Leaves the inputs after the first `kept` for later steps. They have no outputs yet.
  void set_aside_after(std::size_t kept);
  [[nodiscard]] bool has_set_aside() const { return !set_aside_.empty(); }
  /// Outputs now descend from up to `most` of the inputs that were set aside.
  void open_set_aside(std::size_t most);

  /// Returns the output's size in bytes.
  std::size_t route(std::size_t output, task item, std::span<const versioned_task> leaders,
                    run_time now, stint_results& results);
  /// The inputs are complete.
  void close(run_time now, stint_results& results);

 private:
  struct parent {
    std::uint64_t outputs = 0;
    /// With the tokens that outputs have not taken.
    std::vector<group_mark> marks;
  };

  void merge_group(std::span<parcel> parts);
  void open_groups(std::vector<group_mark>& marks);
  std::size_t adopt(task& item) const;
  void stamp(task& item, std::span<const versioned_task> leaders) const;
  std::vector<group_mark> split_marks(std::vector<group_mark>& marks, stage_id consumer);
  std::uint64_t random();

  const plan& plan_;
  const planned_stage& stage_;
  const std::string* name_;
  /// The gathering stages whose origin this is.
  std::vector<stage_id> originates_;
  std::string instance_name_;
  std::uint64_t random_state_;

  batch inputs_;
  std::vector<parent> parents_;
  std::deque<std::pair<task, parent>> set_aside_;
  const char* call_ = "";
  /// Outputs that descend from no input. For a source, this is its position.
  std::uint64_t own_outputs_ = 0;
  std::optional<run_time> due_;
  std::uint64_t epoch_ = 0;
  run_time epoch_began_{};
};

}  // namespace spillway
