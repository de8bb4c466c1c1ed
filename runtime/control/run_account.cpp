#include "runtime/control/run_account.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "runtime/base/counted.hpp"
#include "runtime/observation/report.hpp"

namespace spillway {

committed_work committed_work::of(const restore_point& point, std::size_t stages) {
  committed_work found{
      !point.stages.empty() && std::ranges::all_of(point.stages, &saved_stage::finished),
      std::vector<std::uint64_t>(stages), std::vector<work_counts>(stages),
      std::vector<std::uint64_t>(stages)};
  for (const saved_stage& saved : point.stages) {
    found.positions[saved.stage] = saved.position;
    found.complete[saved.stage] = saved.position - saved.unfinished;
    found.counts[saved.stage] = saved.counts;
  }
  return found;
}

std::string run_account::add(const plan& planned, int cores, std::vector<node_progress> figures,
                             committed_work found) {
  const committed_work before = std::exchange(committed_, std::move(found));
  std::string lines;
  for (stage_id id = 0; id < planned.stages.size() && !is_complete(); ++id) {
    const planned_stage& stage = planned.stages[id];
    if (!stage.kind.traits.live ||
        stage.takes_requests()) {  // The server sends its requests again.
      continue;
    }
    std::uint64_t reached = before.positions[id];
    for (const node_progress& node : figures) {
      reached += id < node.stages.size() ? node.stages[id].emitted : 0;
    }
    const std::uint64_t kept = committed_.positions[id];
    lines += fmt::format("\n\"{}\" is live, so what it emitted since the last commit is lost{}",
                         stage.name,
                         reached > kept ? ": at least " + counted(reached - kept, "task") : "");
  }
  const bool has_figures = !figures.empty();
  keep_only_committed(figures, before.counts, committed_.counts);
  add_generation(history_, planned, figures, cores);
  history_.span = has_figures ? history_.span : std::max(history_.span, noted_span_);
  return lines;
}

void run_account::add_recovery(std::string cause, std::vector<int> lost) {
  history_.recoveries.push_back({history_.span, std::move(cause), std::move(lost)});
}

std::uint64_t run_account::committed(const plan& planned,
                                     std::optional<stage_id> commit_group) const {
  std::uint64_t tasks = 0;
  for (stage_id id = 0; id < planned.stages.size(); ++id) {
    tasks += !commit_group || planned.stages[id].commit_group == commit_group
                 ? committed_.complete[id]
                 : 0;
  }
  return tasks;
}

}  // namespace spillway
