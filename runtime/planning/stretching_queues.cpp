#include "runtime/planning/stretching_queues.hpp"

#include <utility>

namespace spillway {
namespace {

using graph = std::vector<std::vector<std::size_t>>;

// A stage can be stuck in two ways, and each is a vertex.
std::size_t takes_nothing(stage_id stage) { return 2 * stage; }
std::size_t emits_nothing(stage_id stage) { return 2 * stage + 1; }

/// From each way of being stuck to everything that can cause it.
graph causes_of_waiting(const std::vector<planned_stage>& stages) {
  graph causes(2 * stages.size());
  for (stage_id id = 0; id < stages.size(); ++id) {
    causes[emits_nothing(id)].push_back(takes_nothing(id));
    for (const stage_id input : stages[id].inputs) {
      causes[emits_nothing(id)].push_back(emits_nothing(input));
      causes[takes_nothing(input)].push_back(takes_nothing(id));
      if (stages[id].gather) {
        causes[takes_nothing(id)].push_back(emits_nothing(input));
      }
    }
    for (const stage_id asked : stages[id].asks) {
      causes[takes_nothing(id)].push_back(takes_nothing(asked));
    }
    for (const followed_output& leader : stages[id].follows) {
      causes[takes_nothing(id)].push_back(emits_nothing(leader.stage));
    }
  }
  return causes;
}

/// Appends the unseen vertices that `root` reaches, each after those that it leads to.
void walk(const graph& edges, std::size_t root, std::vector<bool>& seen,
          std::vector<std::size_t>& finished) {
  if (seen[root]) {
    return;
  }
  seen[root] = true;
  std::vector<std::pair<std::size_t, std::size_t>> path{{root, 0}};
  while (!path.empty()) {
    auto& [vertex, next_edge] = path.back();
    if (next_edge == edges[vertex].size()) {
      finished.push_back(vertex);
      path.pop_back();
    } else if (const std::size_t next = edges[vertex][next_edge++]; !seen[next]) {
      seen[next] = true;
      path.emplace_back(next, 0);
    }
  }
}

/// A label for each vertex, equal for those that share a cycle (Kosaraju's algorithm).
std::vector<std::size_t> strong_components(const graph& edges) {
  graph reversed(edges.size());
  std::vector<bool> seen(edges.size());
  std::vector<std::size_t> finished;
  for (std::size_t vertex = 0; vertex < edges.size(); ++vertex) {
    walk(edges, vertex, seen, finished);
    for (const std::size_t next : edges[vertex]) {
      reversed[next].push_back(vertex);
    }
  }
  seen.assign(edges.size(), false);
  std::vector<std::size_t> labels(edges.size());
  for (; !finished.empty(); finished.pop_back()) {
    std::vector<std::size_t> members;
    walk(reversed, finished.back(), seen, members);
    for (const std::size_t member : members) {
      labels[member] = finished.back();
    }
  }
  return labels;
}

}  // namespace

void mark_stretching_queues(std::vector<planned_stage>& stages) {
  const std::vector<std::size_t> cycle = strong_components(causes_of_waiting(stages));
  for (stage_id id = 0; id < stages.size(); ++id) {
    for (const followed_output& leader : stages[id].follows) {
      if (!stages[id].inputs.empty() &&
          cycle[takes_nothing(id)] == cycle[emits_nothing(leader.stage)]) {
        stages[id].queue_stretches = true;
      }
    }
  }
}

}  // namespace spillway
