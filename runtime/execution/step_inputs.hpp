#pragma once

#include <cstdint>
#include <vector>

#include "runtime/flow/parcel.hpp"

namespace spillway {

/// What the runtime knows of one input of a step, beside the task.
struct input_record {
  /// With the tokens, and the ends of the spans, that outputs have not taken.
  std::vector<group_mark> marks;
  std::vector<order_span> spans;
  std::uint64_t epoch = 0;
  std::size_t bytes = 0;
  run_time queued_at{};
  /// In this try.
  std::uint64_t outputs = 0;
  /// An earlier try has sent these on, so this one's first outputs are dropped.
  std::uint64_t outputs_sent = 0;
  /// Among the stint's deliveries.
  std::size_t last_delivery = 0;
  std::size_t failed_tries = 0;
  /// It was in a batch that failed.
  bool runs_alone = false;
};

/// The inputs of one step, each with its record.
struct step_inputs {
  batch tasks;
  std::vector<input_record> records;

  void add(task item, input_record record) {
    tasks.push_back(std::move(item));
    records.push_back(std::move(record));
  }
  std::pair<task, input_record> take_last() {
    std::pair last(std::move(tasks.back()), std::move(records.back()));
    tasks.pop_back();
    records.pop_back();
    return last;
  }
  void clear() {
    tasks.clear();
    records.clear();
  }
  [[nodiscard]] std::size_t size() const { return tasks.size(); }
};

}  // namespace spillway
