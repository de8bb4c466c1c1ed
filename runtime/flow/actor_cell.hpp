#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/state/checkpoint.hpp"

namespace spillway {

class stage_actor;

enum class stage_call { start, produce, step, resume, collect, timer, finish, save };

/// Where to find an instance on its node.
struct actor_address {
  stage_id stage = 0;
  device_id device = host_device_id;
  /// Among the stage's instances on that device, if it has no key.
  std::size_t instance = 0;
  std::string key_name = {};
};

/// Word for an instance from outside its calls: a deferred step has ended, or its waker was called.
struct actor_notice {
  actor_address to;
  /// Zero for a waker. For an answer, its question's ticket.
  std::uint64_t deferral = 0;
  /// Each with the name of its output.
  std::vector<std::pair<std::string, task>> outputs = {};
  std::optional<std::string> failure = {};
  enum class kind {
    ending,
    /// The step was lost in a failure that any of several may have caused.
    suspicion,
    /// Such a step is now the only one, and is to be taken again.
    trial,
    /// The step goes on, and these are its outputs so far.
    outputs,
    /// The step goes on, and asks. Its one output is the question, beside the stage's name.
    question,
    answer,
  } what = kind::ending;
  /// The failure says that the input was wrong.
  bool blames_input = false;
  /// By which a worker knows its question.
  std::uint64_t question_number = 0;
  /// Let go once the instance has taken the notice.
  std::shared_ptr<void> receipt = nullptr;
};

/// How an instance stood after its last call.
struct actor_standing {
  /// It has started, or has state to be restored, and has not finished.
  bool alive = false;
  bool retiring = false;
  /// Set while it has a call to go on with, at this time or later.
  std::optional<run_time> resume_at;
  /// Set if that call waits for a newer version: the sum of those that it has.
  std::optional<std::uint64_t> awaits_version_after;
  run_time timer_at = never;
  /// The tasks that it holds unfinished.
  std::size_t deferred = 0;
  /// While a step that leads to an ordered stage is suspended: its input's index, and where what it
  /// will yet emit begins in each order.
  std::optional<std::uint64_t> index;
  std::vector<std::uint64_t> joints;

  /// Its call waits for a time or a waker.
  [[nodiscard]] bool sleeps() const { return resume_at > run_time() && !awaits_version_after; }
};

inline std::uint64_t sum_of_versions(std::span<const versioned_task> leaders) {
  std::uint64_t sum = 0;
  for (const versioned_task& each : leaders) {
    sum += each.version;
  }
  return sum;
}

/// The flow's record of one instance.
struct actor_cell {
  /// As `saved_instance::name`.
  std::string name;

  // These two belong to the lane while it has the instance's turn.
  std::shared_ptr<stage_actor> actor;
  /// What it is to be restored from.
  std::unique_ptr<saved_instance> saved;

  actor_standing standing;
  bool busy = false;
  /// Its waker has been called since it last waited.
  bool woken = false;
  /// Its stage has closed an epoch, which it stays in until it has been saved.
  bool awaits_save = false;
  std::vector<actor_notice> completed;
  /// The epoch of a call under way that no task accounts for.
  std::optional<std::uint64_t> call_epoch;

  [[nodiscard]] run_time resumes_at() const {
    return !standing.resume_at ? never : woken ? run_time() : *standing.resume_at;
  }

  /// No call of it is under way, so its state is whole.
  [[nodiscard]] bool is_between_calls() const {
    return !busy && !standing.resume_at && standing.deferred == 0;
  }

  void hear(actor_notice notice) {
    if (notice.deferral == 0) {
      woken = true;
    } else {
      completed.push_back(std::move(notice));
    }
  }
};

}  // namespace spillway
