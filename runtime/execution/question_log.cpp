#include "runtime/execution/question_log.hpp"

#include <algorithm>

#include "runtime/data/version_stamps.hpp"

namespace spillway {

question_log::entry* question_log::find_unasked(stage_id stage, std::uint64_t digest) {
  const auto found = std::ranges::find_if(entries_, [&](const entry& each) {
    return !each.asked_by && each.stage == stage && each.digest == digest;
  });
  return found != entries_.end() ? &*found : nullptr;
}

question_log::entry& question_log::with_ticket(std::uint64_t ticket) {
  return *std::ranges::find(entries_, ticket, &entry::ticket);
}

void question_log::begin_next_try() {
  for (entry& each : entries_) {
    each.asked_by.reset();
  }
}

void question_log::stamp(task& output) const {
  for (const entry& each : entries_) {
    if (each.answer && each.asked_by && !each.answer->outputs.empty()) {
      take_older_stamps(output, each.answer->outputs.front());
    }
  }
}

}  // namespace spillway
