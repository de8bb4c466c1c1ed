#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/data/lineage_index.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/execution/question_log.hpp"
#include "runtime/flow/task_envelope.hpp"

namespace spillway {

/// What the runtime knows of one input of a step, beside the task.
struct input_record {
  /// With the tokens, and the ends of the spans, that outputs have not taken.
  std::vector<group_mark> marks;
  std::vector<order_span> spans = {};
  std::uint64_t epoch = 0;
  std::size_t bytes = 0;
  run_time queued_at{};
  /// The flow has an `input_note` of it, which is to be kept up to date.
  bool is_noted = false;
  /// In this try.
  std::uint64_t outputs = 0;
  /// An earlier try has sent these on, so this one's first outputs are dropped.
  std::uint64_t outputs_sent = 0;
  /// Among the step batch's deliveries.
  std::size_t last_delivery = 0;
  std::size_t failed_tries = 0;
  /// It was in a batch that failed.
  bool runs_alone = false;
  /// If it is part of a reply that is sent in pieces: what outputs have not taken of its span.
  std::optional<reply_span> in_reply = {};
  /// Null until its step has asked. The inputs of a batch share it.
  std::shared_ptr<question_log> questions = nullptr;
  /// If it is a question: the main outputs so far.
  batch answer = {};
};

/// The inputs of one step, each with its record.
struct step_inputs {
  batch tasks;
  std::vector<input_record> records;

  lineage_index parents = {};
  /// No input is of an epoch outside these.
  std::uint64_t oldest_epoch = 0;
  std::uint64_t newest_epoch = 0;

  /// Leaves `from` as it is if that is `kept`.
  input_record& add(task_envelope& from, bool kept) {
    note_epoch(from.epoch);
    input_record& record = records.emplace_back();
    if (!kept) {
      tasks.push_back(std::move(from.item));
      record.marks = std::move(from.marks);
      record.spans = std::move(from.spans);
    } else {
      tasks.push_back(from.item);
      if (!from.marks.empty() || !from.spans.empty()) {
        record.marks = from.marks;
        record.spans = from.spans;
      }
    }
    record.epoch = from.epoch;
    record.bytes = from.bytes;
    record.queued_at = from.queued_at;
    return record;
  }
  void add(task item, input_record record) {
    note_epoch(record.epoch);
    tasks.push_back(std::move(item));
    records.push_back(std::move(record));
  }
  std::pair<task, input_record> take_last() {
    std::pair last(std::move(tasks.back()), std::move(records.back()));
    tasks.pop_back();
    records.pop_back();
    parents.reset();
    return last;
  }
  void clear() {
    tasks.clear();
    records.clear();
    parents.reset();
  }
  [[nodiscard]] std::size_t size() const { return tasks.size(); }

  void note_epoch(std::uint64_t epoch) {
    oldest_epoch = tasks.empty() ? epoch : std::min(oldest_epoch, epoch);
    newest_epoch = tasks.empty() ? epoch : std::max(newest_epoch, epoch);
  }
};

}  // namespace spillway
