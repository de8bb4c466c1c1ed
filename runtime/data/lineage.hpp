#pragma once

#include <cstdint>
#include <memory>
#include <spillway/task.hpp>
#include <string>
#include <string_view>

#include "runtime/data/time.hpp"

namespace spillway::detail {

/// Where a task comes from. Each emission adds a link, so ids cost nothing until they are read.
struct lineage {
  std::shared_ptr<const lineage> parent;
  /// The stage that emitted the task. Nodes keep these names for the life of the process.
  const std::string* sender = nullptr;
  std::uint64_t ordinal = 0;
  /// The whole id, where it is not made of the above: after a move between nodes, for one.
  std::string spelt_id;
  std::uint64_t index = 0;

  run_time due{};
};

/// A copy of `name` that is never freed, so that a task may outlive its run.
const std::string* lasting_name(std::string_view name);

struct task_access {
  static const std::shared_ptr<const lineage>& lineage_of(const task& of) { return of.lineage_; }
  static void set_lineage(task& of, std::shared_ptr<const lineage> to) {
    of.lineage_ = std::move(to);
  }
  /// Tasks with the same ids, and nothing in them.
  static batch ancestry_of(const batch& tasks);
  static bool has_fields(const task& of);
  /// Gives `heir` each field of `parent` that it lacks.
  static void inherit_fields(task& heir, const task& parent);
  /// About how much memory the task keeps alive.
  static std::size_t weight_bytes(const task& of);
};

}  // namespace spillway::detail
