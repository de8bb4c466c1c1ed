#include "runtime/pipeline/needs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>

namespace spillway {
namespace {

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void check_devices(const stage_entry& stage, const cluster_shape& cluster) {
  const auto devices = stage.find("devices");
  if (!devices) {
    return;
  }
  if (devices->items().empty()) {
    devices->must_be(R"(a list of kinds, like ["gpu", "cpu"])");
  }
  bool accepts_cpu = false;
  for (const setting_reader& kind : devices->items()) {
    accepts_cpu |= kind.one_of({"cpu", "gpu"}) == "cpu";
  }
  if (!accepts_cpu) {
    stage.refuse(
        "devices",
        fmt::format("it needs a GPU, but the run has {} on {} and no GPU: this version "
                    "has no GPU back end. Add \"cpu\" to its devices.",
                    counted(std::reduce(cluster.cores.begin(), cluster.cores.end()), "core"),
                    counted(cluster.cores.size(), "node")));
  }
}

/// In the order written, each once.
std::vector<int> allowed_ranks(const stage_entry& stage, std::size_t node_count) {
  std::vector<int> ranks;
  const auto nodes = stage.find("nodes");
  if (!nodes) {
    ranks.resize(node_count);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }
  std::vector<bool> listed(node_count);
  for (const setting_reader& item : nodes->items()) {
    const auto rank =
        static_cast<std::size_t>(item.whole_number(0, std::numeric_limits<int>::max()));
    if (rank >= node_count) {
      item.refuse(
          fmt::format("names rank {}, but the run has {}, and ranks count from 0. Name "
                      "another, or run with --nodes {}.",
                      rank, counted(node_count, "node"), rank + 1));
    }
    if (!listed[rank]) {
      listed[rank] = true;
      ranks.push_back(static_cast<int>(rank));
    }
  }
  if (ranks.empty()) {
    nodes->must_be("a list of ranks, like [1]");
  }
  return ranks;
}

std::vector<int> candidates_among(std::vector<int> ranks, const stage_entry& stage,
                                  const cluster_shape& cluster) {
  const planned_stage& planned = stage.planned;
  if (planned.kind.traits.writes_files) {
    if (std::ranges::count(ranks, 0) == 0) {
      stage.refuse("nodes", "it writes files, so it runs on rank 0. Add 0 to its nodes.");
    }
    ranks = {0};
  } else if (planned.kind.is_source || !planned.takes_partition()) {
    ranks.resize(1);
  }
  const int largest = std::ranges::max(ranks, {}, [&](int rank) { return cluster.cores[rank]; });
  if (cluster.cores[largest] < planned.width) {
    stage.refuse("width",
                 fmt::format("it needs {} for one step, but the largest node that it can run on "
                             "(rank {}) has {}. Lower its width, or give that node more cores.",
                             counted(planned.width, "core"), largest,
                             counted(cluster.cores[largest], "core")));
  }
  std::erase_if(ranks, [&](int rank) { return cluster.cores[rank] < planned.width; });
  return ranks;
}

std::size_t most_hosts(const planned_stage& stage, std::size_t node_count) {
  const bool is_followed = std::ranges::any_of(
      stage.outputs, [](const planned_output& output) { return !output.followers.empty(); });
  return stage.gather || is_followed ? 1 : stage.instances.value_or(node_count);
}

/// `requests` ends with the stage whose share is one too many.
[[noreturn]] void refuse_shares(const std::vector<stage_entry>& stages,
                                const std::vector<placement_request>& requests, int rank,
                                double total, std::size_t node_count) {
  constexpr std::size_t most_listed = 12;
  std::vector<std::string> holders;
  for (stage_id id = 0; id < requests.size(); ++id) {
    if (requests[id].share && std::ranges::count(requests[id].allowed, rank) > 0) {
      holders.push_back(fmt::format("\"{}\" {:g}", stages[id].planned.name, *requests[id].share));
    }
  }
  if (holders.size() > most_listed) {
    holders.resize(most_listed);
    holders.emplace_back("and others");
  }
  stages[requests.size() - 1].refuse(
      "share",
      fmt::format("with its share, the shares{} add up to {:.10g}, more than the whole ({}). "
                  "Lower them until they add up to at most 1.",
                  node_count > 1 ? fmt::format(" on node {}", rank) : "", total,
                  fmt::join(holders, ", ")));
}

}  // namespace

std::vector<placement_request> check_needs(const std::vector<stage_entry>& stages,
                                           const cluster_shape& cluster) {
  constexpr double rounding = 1e-9;
  const std::size_t node_count = cluster.cores.size();
  std::vector<placement_request> requests;
  std::vector<double> stated(node_count);
  for (const stage_entry& stage : stages) {
    check_devices(stage, cluster);
    const std::vector<int> allowed = allowed_ranks(stage, node_count);
    requests.push_back({allowed, candidates_among(allowed, stage, cluster),
                        most_hosts(stage.planned, node_count), stage.planned.takes_partition(),
                        stage.planned.share});
    for (const int rank : allowed) {
      stated[rank] += stage.planned.share.value_or(0);
      if (stated[rank] > 1 + rounding) {
        refuse_shares(stages, requests, rank, stated[rank], node_count);
      }
    }
  }
  return requests;
}

}  // namespace spillway
