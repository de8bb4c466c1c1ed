#include "deploy/setback_note.hpp"

#include <nlohmann/json.hpp>

#include "runtime/cluster/wire.hpp"

// Its parts are messages that nodes send each other anyway, so they go as the wire's headers.
namespace spillway::deploy {

namespace {

template <class Message>
Message decode_as(const wire_codec& codec, const json& header) {
  return std::get<Message>(std::get<control_message>(codec.decode({.header = header})));
}

}  // namespace

json pack_figures(const std::vector<node_progress>& nodes, const plan& planned) {
  const wire_codec codec(planned);
  json packed = json::array();
  for (const node_progress& node : nodes) {
    packed.push_back(codec.encode(node_update{node}).header);
  }
  return packed;
}

std::vector<node_progress> unpack_figures(const json& packed, const plan& planned) {
  const wire_codec codec(planned);
  std::vector<node_progress> nodes;
  for (const json& header : packed) {
    nodes.push_back(decode_as<node_update>(codec, header).progress);
  }
  return nodes;
}

json pack_setback(const setback& met, const plan& planned) {
  return {{"failure", wire_codec(planned).encode(met.failure).header},
          {"suspects", met.suspects},
          {"progress", pack_figures(met.progress, planned)}};
}

setback unpack_setback(const json& packed, const plan& planned) {
  return {decode_as<node_failure>(wire_codec(planned), packed.at("failure")), packed.at("suspects"),
          unpack_figures(packed.at("progress"), planned)};
}

}  // namespace spillway::deploy
