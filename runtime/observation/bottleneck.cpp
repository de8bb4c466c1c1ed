#include "runtime/observation/bottleneck.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace spillway {
namespace {

/// Whatever is in use for more of the time than this is what the run waited for.
constexpr double saturated = 0.75;

/// The most partitions that a stage could have used at once, and why no more.
struct ceiling {
  double partitions;
  std::string cause;
};

ceiling ceiling_of(const plan& planned, const planned_stage& stage) {
  ceiling lowest{0, "the nodes that it may use: allow it more"};
  for (const int host : stage.hosts) {
    lowest.partitions += planned.cluster.cores[host];
  }
  if (!stage.takes_partition()) {
    return {1, "its thread's time: it waits for something outside, or has too much to do"};
  }
  const auto by_instances = static_cast<double>(stage.instances.value_or(0) * stage.width);
  if (stage.instances && by_instances <= lowest.partitions) {
    lowest = {by_instances, stage.instances == 1
                                ? "its one instance: make its steps cheaper, or wider"
                                : "its instances: allow it more"};
  }
  const double share = std::reduce(stage.guaranteed.begin(), stage.guaranteed.end());
  if (planned.policy == "silo" && share < lowest.partitions) {
    lowest = {share, "its share: raise that, or let the cascade policy lend it idle cores"};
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

}  // namespace

std::optional<bottleneck> find_bottleneck(const plan& planned,
                                          const std::vector<stage_progress>& totals, int cores,
                                          duration span) {
  const double seconds = to_seconds(span);
  if (seconds <= 0) {
    return std::nullopt;
  }
  const auto part_of_cores = [&](const planned_stage& stage, stage_id id) {
    return stage.takes_partition() ? to_seconds(totals[id].occupied) / seconds / cores : 0;
  };
  double all_stages = 0;
  for (stage_id stage = 0; stage < totals.size(); ++stage) {
    all_stages += part_of_cores(planned.stages[stage], stage);
  }
  const auto [largest, largest_part] = highest(planned, part_of_cores);
  const auto [tightest, tightness] = highest(planned, [&](const planned_stage& stage, stage_id id) {
    return to_seconds(totals[id].occupied) / seconds / ceiling_of(planned, stage).partitions;
  });

  if (all_stages > saturated) {
    const bool computes = totals[largest].busy > totals[largest].occupied / 3;
    return bottleneck{
        largest,
        fmt::format(R"("{}" took {:.0f}% of the time of cores that were full{}.)",
                    planned.stages[largest].name, 100 * largest_part / all_stages,
                    computes ? ": add cores or nodes, or make its steps cheaper"
                             : ", mostly not computing: its steps wait, or the host is busy")};
  }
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
  return bottleneck{source, fmt::format(R"("{}" set the pace: no stage was kept busy, and the )"
                                        "cores were idle {:.0f}% of the time.",
                                        planned.stages[source].name, 100 * (1 - all_stages))};
}

}  // namespace spillway
