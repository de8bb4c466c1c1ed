#include "runtime/cluster/wire_terms.hpp"

#include <fmt/format.h>

namespace spillway {

std::map<std::string, std::string> wire_terms(const plan& planned) {
  std::map<std::string, std::string> terms = planned.definition;
  terms["the number of nodes"] = std::to_string(planned.nodes());
  for (stage_id id = 0; id < planned.stages.size(); ++id) {
    const planned_stage& stage = planned.stages[id];
    terms[fmt::format("the plan's stage {}", id)] =
        fmt::format("\"{}\" on nodes [{}]", stage.name, fmt::join(stage.hosts, ", "));
  }
  return terms;
}

}  // namespace spillway
