#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <spillway/pipeline.hpp>
#include <string>
#include <vector>

#include "runtime/pipeline/planner.hpp"

namespace spillway::test {

/// What each stage was given, by name: the id of each task, or for a stage that gathers, the ids of
/// each group joined by spaces.
using deliveries = std::map<std::string, std::vector<std::string>>;

/// A seeded pipeline of fan-outs, merges, filters, generators, batches, gathers, followers,
/// replicas, wide steps and small queues, on a cluster of up to four nodes.
class random_graph {
 public:
  struct stage_model {
    enum class kind { source, plain, generating, batching, stateful, gathering, replicated };
    struct edge {
      std::size_t stage;
      /// From the output named "side".
      bool side;
    };

    std::string name;
    kind is = kind::plain;
    duration cost{};
    /// Each input gives fewer outputs than this; a source gives exactly this many.
    std::size_t outputs = 0;
    std::vector<edge> inputs;
    std::optional<std::size_t> gathers;
    /// It emits on "weights" after this many steps, or at its end.
    std::optional<std::size_t> leads_after;
    bool follows = false;
    deliveries* log = nullptr;
  };

  explicit random_graph(std::uint64_t seed);
  random_graph(const random_graph&) = delete;
  random_graph& operator=(const random_graph&) = delete;

  [[nodiscard]] const plan& planned() const { return plan_; }
  /// What the stages have been given so far, sorted.
  [[nodiscard]] deliveries observed() const;
  /// What a plain sequential interpreter gives them.
  [[nodiscard]] deliveries expected() const;

 private:
  std::vector<stage_model> models_;
  deliveries log_;
  plan plan_;
};

}  // namespace spillway::test
