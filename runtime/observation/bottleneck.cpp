#include "runtime/observation/bottleneck.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "runtime/pipeline/seating.hpp"

namespace spillway {
namespace {

/// Whatever is in use for more of the time than this is what the run waited for.
constexpr double saturated = 0.75;

/// The most cores or GPUs that a stage could have used at once, and why no more.
struct ceiling {
  double partitions;
  std::string cause;
};

ceiling ceiling_of(const plan& planned, const planned_stage& stage) {
  ceiling lowest{0, "the nodes that it may use: allow it more"};
  const bool on_gpu = kind_of(stage) == gpu::device_kind::gpu;
  for (const int host : stage.hosts) {
    lowest.partitions += on_gpu ? static_cast<double>(planned.cluster.devices(host) - 1)
                                : planned.cluster.cores[host];
  }
  if (!stage.takes_partition()) {
    return {1, "its thread's time: it waits for something outside, or has too much to do"};
  }
  const auto by_instances = static_cast<double>(stage.instances.value_or(0) *
                                                (on_gpu ? gpus_per_step(stage) : stage.width));
  if (stage.instances && by_instances <= lowest.partitions) {
    lowest = {by_instances, stage.instances == 1
                                ? "its one instance: make its steps cheaper, or wider"
                                : "its instances: allow it more"};
  }
  const double share = std::reduce(stage.guaranteed.begin(), stage.guaranteed.end());
  if (planned.policy == "silo" && share < lowest.partitions) {
    lowest = {share, "its share: raise that, or let the cascade policy lend it what is idle"};
  }
  return lowest;
}

/// The stage with the highest score, and that score.
template <class Score>
std::pair<stage_id, double> highest(const plan& planned, Score score) {
  std::pair<stage_id, double> best{0, 0};
  for (stage_id stage = 0; stage < planned.stages.size(); ++stage) {
    if (const double value = score(planned.stages[stage], stage); value > best.second) {
      best = {stage, value};
    }
  }
  return best;
}

/// The stage that took most of one kind of device, if that kind was full.
std::optional<bottleneck> find_full(const plan& planned, const std::vector<stage_progress>& totals,
                                    gpu::device_kind kind, double device_seconds) {
  double all_stages = 0;
  const auto [largest, its_time] = highest(planned, [&](const planned_stage& stage, stage_id id) {
    const double time =
        stage.takes_partition() && kind_of(stage) == kind ? to_seconds(totals[id].occupied) : 0;
    all_stages += time;
    return time;
  });
  if (all_stages <= saturated * device_seconds) {
    return std::nullopt;
  }
  const char* devices = kind == gpu::device_kind::gpu ? "GPUs" : "cores";
  const bool computes = totals[largest].busy > totals[largest].occupied / 3;
  return bottleneck{
      largest,
      fmt::format(R"("{}" took {:.0f}% of the {}, which were full{}.)",
                  planned.stages[largest].name, 100 * its_time / all_stages, devices,
                  computes ? fmt::format(": add {}, or make its steps cheaper", devices)
                           : ", and mostly did not compute: its steps wait, or the host is busy")};
}

}  // namespace

std::optional<bottleneck> find_bottleneck(const plan& planned,
                                          const std::vector<stage_progress>& totals,
                                          device_counts devices, duration span) {
  const double seconds = to_seconds(span);
  if (seconds <= 0) {
    return std::nullopt;
  }
  if (auto full = find_full(planned, totals, gpu::device_kind::gpu, devices.gpus * seconds)) {
    return full;
  }
  if (auto full = find_full(planned, totals, gpu::device_kind::cpu, devices.cores * seconds)) {
    return full;
  }
  const auto [tightest, tightness] = highest(planned, [&](const planned_stage& stage, stage_id id) {
    return to_seconds(totals[id].occupied) / seconds / ceiling_of(planned, stage).partitions;
  });
  if (tightness > saturated) {
    return bottleneck{tightest,
                      fmt::format(R"("{}" used {:.0f}% of {}.)", planned.stages[tightest].name,
                                  100 * std::min(tightness, 1.0),
                                  ceiling_of(planned, planned.stages[tightest]).cause)};
  }
  const auto [source, emitted] = highest(planned, [&](const planned_stage& stage, stage_id id) {
    return stage.kind.is_source ? static_cast<double>(totals[id].emitted) : 0;
  });
  if (emitted == 0) {
    return std::nullopt;
  }
  return bottleneck{
      source,
      fmt::format(
          R"("{}" set the pace: no stage was kept busy. Feed it faster, or use fewer devices.)",
          planned.stages[source].name)};
}

}  // namespace spillway
