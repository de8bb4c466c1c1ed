#include <fmt/format.h>

#include <numeric>

#include "benchmarks/command_run.hpp"

// How costs grow with tasks, stages and nodes.
namespace spillway::bench {
namespace {

struct cost {
  double seconds;
  double mebibytes;
};

/// Of the whole command.
cost cost_of_chain(int stages, int tasks) {
  std::string text = fmt::format(
      "[stages]\ns0 = {{ uses = 'arrivals', with = {{ count = {}, bytes = 64 }} }}\n", tasks);
  for (int stage = 1; stage <= stages; ++stage) {
    text += fmt::format("s{} = {{ uses = 'pass', from = 's{}' }}\n", stage, stage - 1);
  }
  const test::scratch_folder folder;
  pipeline_run run(folder.write("chain.toml", text), {});
  return {run.seconds(), run.peak_mebibytes()};
}

figures scaling(const settings& chosen) {
  const int tasks = chosen.effort(1'000'000, 200'000);
  const cost base = cost_of_chain(4, tasks);
  const cost longer = cost_of_chain(4, 10 * tasks);
  const cost deeper = cost_of_chain(40, tasks);
  return {at_most("time for ten times the tasks", longer.seconds / base.seconds, 11),
          at_most("memory for ten times the tasks", longer.mebibytes / base.mebibytes, 1.1),
          at_most("time for ten times the stages", deeper.seconds / base.seconds, 11)};
}

/// Every message of the run, heartbeats and commits included, as the nodes' logs count them.
double messages_in(const std::filesystem::path& run_folder, int nodes) {
  constexpr std::string_view lead = "messages sent: ";
  double messages = 0;
  for (int rank = 0; rank < nodes; ++rank) {
    const std::string log = test::read_file(run_folder / fmt::format("nodes/{}.log", rank));
    messages += std::stod(log.substr(log.rfind(lead)).substr(lead.size()));
  }
  return messages;
}

/// Each task leaves rank 0 and comes back. The input grows with the nodes that take it, as it would
/// on a cluster.
double messages_per_task(int nodes) {
  constexpr int seconds = 4;
  std::vector<int> others(nodes - 1);
  std::iota(others.begin(), others.end(), 1);
  const int rate = 25 * (nodes - 1);
  pipeline_run run(pipeline_file("spilling"),
                   setting({fmt::format("input.with.count={}", rate * seconds),
                            fmt::format("input.with.rate={}", rate), "compute.with.ms=0.5",
                            fmt::format("compute.nodes=[{}]", fmt::join(others, ","))},
                           {"--nodes", std::to_string(nodes)}));
  return messages_in(run.finish(), nodes) / (rate * seconds);
}

figures nodes(const settings& /*chosen*/) {
  figures found;
  for (const int count : {2, 4, 8, 16, 32}) {
    found.push_back(
        bar("messages a task", fmt::format("Spillway, {} nodes", count), messages_per_task(count)));
  }
  found.push_back(
      at_most("those of 32 nodes over those of 2", found.back().value / found.front().value, 1.1));
  return found;
}

}  // namespace

void add_scaling_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"scaling", scaling, true}, {"nodes", nodes}});
}

}  // namespace spillway::bench
