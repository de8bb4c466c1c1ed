#include "runtime/observation/recent_bottleneck.hpp"

#include <nlohmann/json.hpp>

namespace spillway {

void recent_bottleneck::amend(json& report, const plan& planned,
                              const std::vector<node_progress>& nodes) {
  constexpr std::chrono::seconds window{10};
  constexpr std::chrono::seconds spacing{1};
  sample present{{}, std::vector<stage_progress>(planned.stages.size())};
  for (const node_progress& node : nodes) {
    present.at = std::max(present.at, node.devices_until);
    for (stage_id id = 0; id < node.stages.size(); ++id) {
      present.totals[id].emitted += node.stages[id].emitted;
      present.totals[id].busy += node.stages[id].busy;
      present.totals[id].occupied += node.stages[id].occupied;
    }
  }
  // A resumed run's clock does not begin at zero, so there is no sample until a node has told it.
  if (present.at > (samples_.empty() ? run_time() : samples_.back().at + spacing)) {
    samples_.push_back(present);
  }
  while (samples_.size() > 1 && present.at - samples_[1].at >= window) {
    samples_.pop_front();
  }
  if (samples_.empty() || present.at - samples_.front().at < window) {
    return;
  }
  const sample& earlier = samples_.front();
  for (stage_id id = 0; id < planned.stages.size(); ++id) {
    present.totals[id].emitted -= earlier.totals[id].emitted;
    present.totals[id].busy -= earlier.totals[id].busy;
    present.totals[id].occupied -= earlier.totals[id].occupied;
  }
  report.erase("bottleneck");
  if (const auto limit =
          find_bottleneck(planned, present.totals, {report.at("cores"), report.at("gpus")},
                          present.at - earlier.at)) {
    report["bottleneck"] = {{"stage", planned.stages[limit->stage].name},
                            {"reason", limit->reason}};
  }
}

}  // namespace spillway
