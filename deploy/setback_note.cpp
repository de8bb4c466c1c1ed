#include "deploy/setback_note.hpp"

#include <nlohmann/json.hpp>

#include "runtime/cluster/wire.hpp"

// Its parts are messages that nodes send each other anyway, so they go as the wire's headers.
namespace spillway::deploy {

json pack_setback(const setback& met, const plan& planned) {
  const wire_codec codec(planned);
  json progress = json::array();
  for (const node_progress& node : met.progress) {
    progress.push_back(codec.encode(node_update{node}).header);
  }
  return {{"failure", codec.encode(met.failure).header},
          {"suspects", met.suspects},
          {"progress", std::move(progress)}};
}

setback unpack_setback(const json& packed, const plan& planned) {
  const wire_codec codec(planned);
  const auto decode = [&](const json& header) {
    return std::get<control_message>(codec.decode({.header = header}));
  };
  setback met{std::get<node_failure>(decode(packed.at("failure"))), packed.at("suspects")};
  for (const json& header : packed.at("progress")) {
    met.progress.push_back(std::get<node_update>(decode(header)).progress);
  }
  return met;
}

}  // namespace spillway::deploy
