#include "runtime/observation/report.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/observation/bottleneck.hpp"
#include "runtime/pipeline/seating.hpp"

namespace spillway {
namespace {

constexpr int report_format = 1;

double rounded(double value) { return std::round(value * 1e6) / 1e6; }

void add(stage_progress& total, const stage_progress& part) {
  total.completed += part.completed;
  total.failed += part.failed;
  total.emitted += part.emitted;
  total.retried += part.retried;
  total.spilled += part.spilled;
  total.late += part.late;
  total.queued += part.queued;
  total.busy += part.busy;
  total.borrowed += part.borrowed;
  total.occupied += part.occupied;
  total.latency.merge(part.latency);
}

device_counts count_devices(const plan& planned, int cores) {
  device_counts counts{.cores = cores};
  for (const std::vector<gpu::device>& on_node : planned.cluster.gpus) {
    counts.gpus += static_cast<int>(on_node.size());
  }
  return counts;
}

/// The devices of the kinds that stages prefer.
int capacity_of(const plan& planned, device_counts counts) {
  const auto is_preferred = [&](gpu::device_kind kind) {
    return std::ranges::any_of(planned.stages, [&](const planned_stage& stage) {
      return stage.takes_partition() && kind_of(stage) == kind;
    });
  };
  if (!is_preferred(gpu::device_kind::gpu)) {
    return counts.cores;
  }
  return counts.gpus + (is_preferred(gpu::device_kind::cpu) ? counts.cores : 0);
}

json stage_report(const planned_stage& stage, const stage_progress& total) {
  const auto milliseconds = [&](double fraction) {
    return rounded(1000 * to_seconds(total.latency.quantile(fraction)));
  };
  json report = {{"completed", total.completed},
                 {"emitted", total.emitted},
                 {"failed", total.failed},
                 {"retried", total.retried},
                 {"queued", total.queued},
                 {"spilled", total.spilled},
                 {"busy_seconds", rounded(to_seconds(total.busy))},
                 {"borrowed_seconds", rounded(to_seconds(total.borrowed))},
                 {"latency_ms", {{"p50", milliseconds(0.5)}, {"p99", milliseconds(0.99)}}}};
  if (stage.takes_partition()) {
    report["device"] = kind_of(stage) == gpu::device_kind::gpu ? "gpu" : "cpu";
  }
  if (stage.deadline) {
    report["late"] = total.late;
  }
  return report;
}

}  // namespace

json make_report(const plan& planned, const std::vector<node_progress>& nodes, int cores_in_run,
                 run_status status, const std::string& error) {
  const device_counts devices = count_devices(planned, cores_in_run);
  constexpr std::array status_names{"running", "done", "interrupted", "failed"};
  json report = {
      {"format", report_format},  {"pipeline", planned.name},
      {"policy", planned.policy}, {"status", status_names[static_cast<std::size_t>(status)]},
      {"cores", cores_in_run},    {"gpus", devices.gpus}};
  if (status == run_status::failed) {
    report["error"] = error;
  }

  std::vector<stage_progress> totals(planned.stages.size());
  run_time first = never;
  run_time last{};
  duration busy{};
  for (std::size_t rank = 0; rank < planned.cluster.cores.size(); ++rank) {
    std::uint64_t completed = 0;
    for (stage_id id = 0; rank < nodes.size() && id < nodes[rank].stages.size(); ++id) {
      const stage_progress& part = nodes[rank].stages[id];
      add(totals[id], part);
      if (planned.stages[id].takes_partition()) {
        completed += part.completed;
        busy += part.busy - part.overflowed;
      }
      first = std::min(first, nodes[rank].first_task);
      last = std::max(last, nodes[rank].last_task);
    }
    report["nodes"].push_back({{"rank", rank}, {"completed", completed}});
  }
  for (stage_id id = 0; id < totals.size(); ++id) {
    report["order"].push_back(planned.stages[id].name);
    report["stages"][planned.stages[id].name] = stage_report(planned.stages[id], totals[id]);
  }

  double energy = 0;
  for (const node_progress& node : nodes) {
    energy += node.energy_joules;
  }
  if (energy > 0) {
    report["energy_joules"] = rounded(energy);
  }

  const duration span = first < last ? last - first : duration();
  report["seconds"] = rounded(to_seconds(span));
  // Starting a stage is busy time too, and may come before the first task.
  report["utilization"] =
      first < last ? rounded(std::min(
                         to_seconds(busy) / to_seconds(span) / capacity_of(planned, devices), 1.0))
                   : 0;
  const auto limit = find_bottleneck(planned, totals, devices, span);
  if (limit && status != run_status::failed) {
    report["bottleneck"] = {{"stage", planned.stages[limit->stage].name},
                            {"reason", limit->reason}};
  }
  return report;
}

}  // namespace spillway
