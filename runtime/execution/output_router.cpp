#include "runtime/execution/output_router.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace spillway {
namespace {
using detail::task_access;

constexpr duration epoch_length = std::chrono::seconds(1);

/// SplitMix64's output function.
std::uint64_t mix(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

void spend(const std::vector<group_mark>& marks, stint_results& results) {
  for (const group_mark& mark : marks) {
    if (mark.token != 0) {
      results.spent_marks.push_back(mark);
    }
  }
}

}  // namespace

output_router::output_router(const plan& planned, stage_id stage, int rank, std::size_t instance)
    : plan_(planned),
      stage_(planned.stages[stage]),
      name_(detail::lasting_name(stage_.name)),
      instance_name_(fmt::format("{}-{}", rank, instance)),
      random_state_(mix(mix(mix(stage + 1) + rank) + instance)) {
  for (const stage_id gatherer : stage_.gathered_by) {
    if (planned.stages[gatherer].gather == stage) {
      originates_.push_back(gatherer);
    }
  }
}

std::uint64_t output_router::random() { return mix(random_state_ += 0x9e3779b97f4a7c15); }

void output_router::open(const char* call) { call_ = call; }

void output_router::open(std::span<parcel> inputs) {
  if (stage_.gather) {
    merge_group(inputs);
  }
  parents_.resize(inputs.size());
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    inputs_.push_back(std::move(inputs[position].item));
    parents_[position] = {.marks = std::move(inputs[position].marks)};
    if (position == 0 || !stage_.gather) {
      open_groups(parents_[position].marks);
    }
  }
}

void output_router::set_aside_after(std::size_t kept) {
  while (inputs_.size() > kept) {
    set_aside_.emplace_front(std::move(inputs_.back()), std::move(parents_.back()));
    inputs_.pop_back();
    parents_.pop_back();
  }
}

void output_router::open_set_aside(std::size_t most) {
  parents_.clear();
  for (; inputs_.size() < most && has_set_aside(); set_aside_.pop_front()) {
    inputs_.push_back(std::move(set_aside_.front().first));
    parents_.push_back(std::move(set_aside_.front().second));
  }
}

// Puts a group's parts in the order of their ids, and their marks for outer groups on the first.
void output_router::merge_group(std::span<parcel> parts) {
  std::vector<std::pair<std::string, parcel>> by_id;
  std::vector<group_mark> merged;
  for (parcel& part : parts) {
    for (const group_mark& mark : std::exchange(part.marks, {})) {
      const auto same = std::ranges::find(merged, mark.group, &group_mark::group);
      if (same == merged.end()) {
        merged.push_back(mark);
      } else {
        same->token += mark.token;
      }
    }
    by_id.emplace_back(part.item.id(), std::move(part));
  }
  std::ranges::sort(by_id, [](const auto& left, const auto& right) {
    return strverscmp(left.first.c_str(), right.first.c_str()) < 0;
  });
  for (std::size_t position = 0; position < parts.size(); ++position) {
    parts[position] = std::move(by_id[position].second);
  }
  parts.front().marks = std::move(merged);
}

void output_router::open_groups(std::vector<group_mark>& marks) {
  for (const stage_id gatherer : originates_) {
    marks.push_back({.gatherer = gatherer, .group = random()});
  }
}

// Finds the input that `item` descends from. One made afresh is given to the first.
std::size_t output_router::adopt(task& item) const {
  for (std::size_t position = 0; position < inputs_.size(); ++position) {
    if (task_access::lineage_of(inputs_[position]) == task_access::lineage_of(item)) {
      return position;
    }
  }
  // Refused for a batch of any size, so that the mistake does not wait for a busy moment to show.
  if (stage_.batch > 1 && !stage_.gathered_by.empty()) {
    throw std::logic_error(fmt::format(
        R"("{}" gathers this stage's outputs, so each must be made from its input with derive())",
        plan_.stages[stage_.gathered_by.front()].name));
  }
  task_access::inherit_fields(item, inputs_.front());
  return 0;
}

void output_router::stamp(task& item, std::span<const versioned_task> leaders) const {
  json versions = item.fields().value("versions", json::object());
  if (!versions.is_object()) {
    throw std::logic_error(
        R"(the field "versions" is where a follower's outputs are stamped: rename the task's own)");
  }
  for (std::size_t position = 0; position < leaders.size(); ++position) {
    versions[stage_.follows[position].name] = leaders[position].version;
  }
  item.set_field("versions", std::move(versions));
}

std::vector<group_mark> output_router::split_marks(std::vector<group_mark>& marks,
                                                   stage_id consumer) {
  std::vector<group_mark> passed;
  for (group_mark& mark : marks) {
    if (mark.gatherer == consumer ||
        std::ranges::count(plan_.stages[consumer].gathered_by, mark.gatherer) > 0) {
      passed.push_back({mark.gatherer, mark.group, random()});
      mark.token -= passed.back().token;
    }
  }
  return passed;
}

std::size_t output_router::route(std::size_t output, task item,
                                 std::span<const versioned_task> leaders, run_time now,
                                 stint_results& results) {
  auto link = std::make_shared<detail::lineage>();
  link->sender = name_;
  std::vector<group_mark> own_marks;
  std::vector<group_mark>* marks = &own_marks;
  if (!inputs_.empty()) {
    const std::size_t position = adopt(item);
    link->parent = task_access::lineage_of(inputs_[position]);
    link->ordinal = parents_[position].outputs++;
    link->index = link->parent->index;
    link->epoch = link->parent->epoch;
    link->due = link->parent->due;
    marks = &parents_[stage_.gather ? 0 : position].marks;
  } else if (stage_.kind.is_source) {
    if (now - epoch_began_ >= epoch_length) {
      epoch_ += own_outputs_ > 0 ? 1 : 0;
      epoch_began_ = now;
    }
    link->ordinal = link->index = own_outputs_++;
    link->epoch = epoch_;
    link->due = due_.value_or(now);
    results.latencies.push_back(now - link->due);
    open_groups(own_marks);
  } else {
    link->spelt_id = fmt::format("{}.{}-{}-{}", *name_, call_, instance_name_, own_outputs_++);
    link->due = now;
  }
  task_access::set_lineage(item, std::move(link));
  if (!leaders.empty()) {
    stamp(item, leaders);
  }

  const planned_output& planned = stage_.outputs[output];
  const std::size_t bytes = task_access::weight_bytes(item);
  ++results.emitted;
  if (!planned.followers.empty()) {
    results.publications.emplace_back(output, item);
  }
  for (const stage_id consumer : planned.consumers) {
    parcel& sent = results.deliveries.emplace_back(consumer, parcel{.bytes = bytes}).second;
    sent.marks = split_marks(*marks, consumer);
    if (consumer == planned.consumers.back()) {
      std::swap(sent.item, item);
    } else {
      sent.item = item;
    }
  }
  spend(own_marks, results);
  return bytes;
}

void output_router::close(run_time now, stint_results& results) {
  for (std::size_t position = 0; position < inputs_.size(); ++position) {
    results.latencies.push_back(now - task_access::lineage_of(inputs_[position])->due);
    spend(parents_[position].marks, results);
  }
  inputs_.clear();
}

}  // namespace spillway
